//! Writes GGUF version 3.

use std::collections::VecDeque;
use std::io::{self, Read, Write};

use crate::error::Fault;
use crate::header::{self, Header, SIGNATURE};
use crate::metadata::Metadata;
use crate::tensor::{Tensor, TensorType};
use crate::value::{ARRAY_ID, Array, BOOL_ID, STRING_ID, Value, number_types};

const VERSION: u32 = 3;

/// Writes a whole file from tensors that are in memory or mapped.
pub fn write(out: impl Write, metadata: &Metadata, tensors: &[Tensor]) -> io::Result<()> {
    let index = tensors.iter().map(|tensor| (tensor.name.as_str(), tensor.shape.as_slice(), tensor.kind));
    let mut writer = Writer::new(out, metadata, index)?;
    tensors.iter().try_for_each(|tensor| writer.write_data(&tensor.data))?;
    writer.finish().map(drop)
}

/// Writes a file whose tensor data arrives piece by piece, and so need not fit in memory.
#[derive(Debug)]
pub struct Writer<W> {
    out: W,
    /// For each unfinished tensor, the bytes still to come and the padding after them.
    pending: VecDeque<(usize, usize)>,
}

impl<W: Write> Writer<W> {
    /// Writes the header. `tensors` gives the name, shape and type of each tensor that will follow.
    ///
    /// A header that the reader would refuse is an error of the kind [`io::ErrorKind::InvalidInput`].
    pub fn new<'a>(
        mut out: W,
        metadata: &Metadata,
        tensors: impl IntoIterator<Item = (&'a str, &'a [usize], TensorType)>,
    ) -> io::Result<Self> {
        let refuse = |fault: Fault| invalid(format!("the file to be written {fault}"));
        let alignment = header::alignment(metadata).map_err(refuse)?;
        let tensors: Vec<_> = tensors.into_iter().collect();
        let mut head = Encoder([SIGNATURE, &VERSION.to_le_bytes()].concat());
        head.count(tensors.len());
        head.count(metadata.iter().len());
        for (key, value) in metadata.iter() {
            head.string(key.as_bytes());
            head.value(value);
        }
        let mut offset = 0_usize;
        let mut pending = VecDeque::new();
        for (name, shape, kind) in tensors {
            let impossible = || invalid(format!("tensor {name} cannot have the shape {shape:?} in {kind}"));
            let bytes = kind.bytes(shape).ok_or_else(impossible)?;
            head.entry(name, shape, kind, offset);
            let end = offset.checked_add(bytes).ok_or_else(impossible)?;
            offset = end.checked_next_multiple_of(alignment).ok_or_else(impossible)?;
            if bytes > 0 {
                pending.push_back((bytes, offset - end));
            }
        }
        let data_start = Header::parse(&head.0).map_err(refuse)?.data_start;
        head.0.resize(data_start, 0);
        out.write_all(&head.0)?;
        Ok(Self { out, pending })
    }

    /// Writes the next bytes of the tensors' data, which may be cut anywhere. Padding is added.
    pub fn write_data(&mut self, mut data: &[u8]) -> io::Result<()> {
        while !data.is_empty() {
            let excess = || invalid("there is more data than the tensors hold".into());
            let (left, padding) = self.pending.front_mut().ok_or_else(excess)?;
            let (piece, rest) = data.split_at(data.len().min(*left));
            self.out.write_all(piece)?;
            *left -= piece.len();
            data = rest;
            if *left == 0 {
                io::copy(&mut io::repeat(0).take(*padding as u64), &mut self.out)?;
                self.pending.pop_front();
            }
        }
        Ok(())
    }

    /// Checks that every tensor is complete, then flushes and returns the output.
    pub fn finish(mut self) -> io::Result<W> {
        if !self.pending.is_empty() {
            return Err(invalid(format!("the data of {} tensors is incomplete", self.pending.len())));
        }
        self.out.flush()?;
        Ok(self.out)
    }
}

fn invalid(message: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, message)
}

/// Builds a header's bytes, in little-endian order.
struct Encoder(Vec<u8>);

impl Encoder {
    fn u32(&mut self, number: u32) {
        self.0.extend(number.to_le_bytes());
    }

    fn count(&mut self, count: usize) {
        self.0.extend((count as u64).to_le_bytes());
    }

    fn string(&mut self, text: &[u8]) {
        self.count(text.len());
        self.0.extend(text);
    }

    fn entry(&mut self, name: &str, shape: &[usize], kind: TensorType, offset: usize) {
        self.string(name.as_bytes());
        self.u32(shape.len() as u32);
        shape.iter().for_each(|&size| self.count(size));
        self.u32(kind.id());
        self.count(offset);
    }

    fn typed(&mut self, id: u32) -> &mut Self {
        self.u32(id);
        self
    }

    fn items<T>(&mut self, id: u32, items: impl ExactSizeIterator<Item = T>, put: impl Fn(&mut Self, T)) {
        self.typed(id).count(items.len());
        items.for_each(|item| put(self, item));
    }
}

macro_rules! write_values {
    ($($variant:ident $number:ident = $id:literal $item:ident,)*) => {
        impl Encoder {
            fn value(&mut self, value: &Value) {
                match value {
                    $(Value::$variant(number) => self.typed($id).0.extend(number.to_le_bytes()),)*
                    Value::Bool(flag) => self.typed(BOOL_ID).0.push((*flag).into()),
                    Value::String(text) => self.typed(STRING_ID).string(text),
                    Value::Array(array) => self.typed(ARRAY_ID).array(array),
                }
            }

            fn array(&mut self, array: &Array) {
                match array {
                    $(Array::$variant(items) => {
                        self.items($id, items.iter(), |out, number| out.0.extend(number.to_le_bytes()))
                    })*
                    Array::Bool(items) => self.items(BOOL_ID, items.iter(), |out, &flag| out.0.push(flag.into())),
                    Array::String(items) => self.items(STRING_ID, items.iter(), Self::string),
                    Array::Array(items) => self.items(ARRAY_ID, items.iter(), Self::array),
                }
            }
        }
    };
}

number_types!(write_values);
