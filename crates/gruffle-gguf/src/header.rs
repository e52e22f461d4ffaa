//! Parses what precedes the tensor data: signature, version, metadata and tensor index.
//!
//! No count is trusted. Memory grows only with bytes that are really there.

use std::collections::HashSet;

use crate::error::Fault;
use crate::limits;
use crate::metadata::Metadata;
use crate::recognize::identify;
use crate::tensor::TensorType;
use crate::value::{ARRAY_ID, Array, BOOL_ID, STRING_ID, Value, number_types};

pub(crate) const SIGNATURE: &[u8] = b"GGUF";

type Parsed<T> = Result<T, Fault>;

pub(crate) struct Header {
    pub version: u32,
    pub metadata: Metadata,
    pub index: Vec<Entry>,
    /// The file offset of the tensor data, which the entries' offsets count from.
    pub data_start: usize,
}

/// A tensor as the index describes it.
pub(crate) struct Entry {
    pub name: String,
    pub shape: Vec<usize>,
    pub kind: TensorType,
    pub offset: usize,
    pub bytes: usize,
}

impl Header {
    pub fn parse(file: &[u8]) -> Parsed<Self> {
        if !file.starts_with(SIGNATURE) && !SIGNATURE.starts_with(file) {
            return Err(identify(file));
        }
        let mut reader = Reader { file, position: 0, subject: "the header".into() };
        reader.take(SIGNATURE.len())?;
        let version = reader.version()?;
        let tensors = reader.count("tensors", limits::TENSORS)?;
        let keys = reader.count("keys", limits::KEYS)?;
        let metadata = reader.metadata(keys)?;
        let alignment = alignment(&metadata)?;
        let index = reader.index(tensors, alignment)?;
        Ok(Self { version, metadata, index, data_start: reader.position.next_multiple_of(alignment) })
    }
}

/// Reads `general.alignment`, which the offset of each tensor's data is a multiple of.
pub(crate) fn alignment(metadata: &Metadata) -> Parsed<usize> {
    const KEY: &str = "general.alignment";
    let Some(value) = metadata.value(KEY) else { return Ok(32) };
    match metadata.require::<usize>(KEY) {
        Ok(bytes @ 8..=limits::ALIGNMENT) if bytes.is_multiple_of(8) => Ok(bytes),
        _ => Err(Fault::Damaged(format!(
            "{KEY} is {value}, not a multiple of 8 from 8 to {}",
            limits::ALIGNMENT
        ))),
    }
}

struct Reader<'a> {
    file: &'a [u8],
    position: usize,
    /// The key or tensor that is being read, which error messages name.
    subject: String,
}

impl<'a> Reader<'a> {
    fn version(&mut self) -> Parsed<u32> {
        let reason = match self.u32()? {
            version @ (2 | 3) => return Ok(version),
            swapped if (1..=3).contains(&swapped.swap_bytes()) => {
                "it is big-endian, and only little-endian files can be read".into()
            }
            version => format!("it has GGUF version {version}, and only versions 2 and 3 can be read"),
        };
        Err(Fault::Unsupported(reason))
    }

    fn metadata(&mut self, keys: usize) -> Parsed<Metadata> {
        let mut metadata = Metadata::new();
        for number in 1..=keys {
            let key = self.name("key", number)?;
            if metadata.insert(key, self.value()?).is_some() {
                return Err(self.damaged("appears twice"));
            }
        }
        Ok(metadata)
    }

    fn index(&mut self, tensors: usize, alignment: usize) -> Parsed<Vec<Entry>> {
        let mut names = HashSet::new();
        let entries = (1..=tensors).map(|number| {
            let name = self.name("tensor", number)?;
            if !names.insert(name) {
                return Err(self.damaged("appears twice"));
            }
            self.entry(name, alignment)
        });
        entries.collect()
    }

    fn entry(&mut self, name: &str, alignment: usize) -> Parsed<Entry> {
        let dimensions = self.u32()?;
        let dimensions = self.within(dimensions.into(), "dimensions", limits::DIMENSIONS)?;
        let shape: Vec<_> =
            (0..dimensions).map(|_| self.count("elements", usize::MAX)).collect::<Parsed<_>>()?;
        let id = self.u32()?;
        let kind = TensorType::from_id(id).ok_or_else(|| Fault::Unsupported(self.unknown_type(id)))?;
        let offset = self.count("bytes of offset", usize::MAX)?;
        if !offset.is_multiple_of(alignment) {
            return Err(
                self.damaged(&format!("has the offset {offset}, which is no multiple of {alignment}"))
            );
        }
        let impossible = || self.damaged(&format!("has the shape {shape:?}, which is impossible in {kind}"));
        let bytes = kind.bytes(&shape).ok_or_else(impossible)?;
        Ok(Entry { name: name.to_owned(), shape, kind, offset, bytes })
    }

    fn unknown_type(&self, id: u32) -> String {
        let subject = &self.subject;
        match id {
            4 | 5 | 31..=33 | 36..=38 => {
                format!("{subject} has type {id}, which GGUF has withdrawn (as it has Q4_0_4_4 and its kin)")
            }
            _ => format!("{subject} has the unknown type {id}"),
        }
    }

    /// Reads the name of a key or a tensor, and makes it the subject of messages.
    fn name(&mut self, what: &str, number: usize) -> Parsed<&'a str> {
        self.subject = format!("{what} number {number}");
        let length = self.count("bytes of name", limits::NAME_BYTES)?;
        match str::from_utf8(self.take(length)?) {
            Ok(name) if !name.is_empty() && !name.contains(char::is_control) => {
                self.subject = format!("{what} {name}");
                Ok(name)
            }
            _ => Err(self.damaged("has no readable name")),
        }
    }

    fn string(&mut self) -> Parsed<&'a [u8]> {
        let length = self.count("bytes", limits::HEADER_BYTES)?;
        self.take(length)
    }

    fn bool(&mut self) -> Parsed<bool> {
        match self.fixed()? {
            [byte @ (0 | 1)] => Ok(byte == 1),
            [byte] => Err(self.damaged(&format!("has {byte} for true or false"))),
        }
    }

    fn count(&mut self, unit: &str, limit: usize) -> Parsed<usize> {
        let count = u64::from_le_bytes(self.fixed()?);
        self.within(count, unit, limit)
    }

    fn within(&self, count: u64, unit: &str, limit: usize) -> Parsed<usize> {
        let accepted = usize::try_from(count).ok().filter(|&count| count <= limit);
        accepted.ok_or_else(|| {
            self.damaged(&format!("claims {count} {unit}, which exceeds the limit of {limit}"))
        })
    }

    fn u32(&mut self) -> Parsed<u32> {
        self.fixed().map(u32::from_le_bytes)
    }

    fn fixed<const N: usize>(&mut self) -> Parsed<[u8; N]> {
        Ok(self.take(N)?.as_chunks().0[0])
    }

    fn take(&mut self, length: usize) -> Parsed<&'a [u8]> {
        let Some(bytes) = self.file[self.position..].get(..length) else {
            let size = self.file.len();
            return Err(Fault::Incomplete(format!("it ends after {size} bytes, within {}", self.subject)));
        };
        self.position += length;
        if self.position > limits::HEADER_BYTES {
            return Err(
                self.damaged(&format!("exceeds the header's limit of {} bytes", limits::HEADER_BYTES))
            );
        }
        Ok(bytes)
    }

    fn damaged(&self, predicate: &str) -> Fault {
        Fault::Damaged(format!("{} {predicate}", self.subject))
    }
}

macro_rules! read_values {
    ($($variant:ident $number:ident = $id:literal $item:ident,)*) => {
        impl Reader<'_> {
            fn value(&mut self) -> Parsed<Value> {
                Ok(match self.u32()? {
                    $($id => Value::$variant($number::from_le_bytes(self.fixed()?)),)*
                    BOOL_ID => Value::Bool(self.bool()?),
                    STRING_ID => Value::String(self.string()?.to_vec()),
                    ARRAY_ID => Value::Array(self.array(1)?),
                    id => return Err(self.damaged(&format!("has the unknown value type {id}"))),
                })
            }

            fn array(&mut self, depth: usize) -> Parsed<Array> {
                self.within(depth as u64, "levels of arrays", limits::ARRAY_DEPTH)?;
                let id = self.u32()?;
                let count = self.count("items", limits::ARRAY_ITEMS)?;
                Ok(match id {
                    $($id => {
                        let (items, _) = self.take(count * size_of::<$number>())?.as_chunks();
                        Array::$variant(items.iter().copied().map($number::from_le_bytes).collect())
                    })*
                    BOOL_ID => Array::Bool((0..count).map(|_| self.bool()).collect::<Parsed<_>>()?),
                    STRING_ID => Array::String((0..count).map(|_| self.string()).collect::<Parsed<_>>()?),
                    ARRAY_ID => Array::Array((0..count).map(|_| self.array(depth + 1)).collect::<Parsed<_>>()?),
                    id => return Err(self.damaged(&format!("has items of the unknown type {id}"))),
                })
            }
        }
    };
}

number_types!(read_values);
