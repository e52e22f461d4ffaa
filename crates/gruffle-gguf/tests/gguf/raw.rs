//! Spells out files by the specification, without the crate's writer, and lets them break any rule.

pub const U8: u32 = 0;
pub const U32: u32 = 4;
pub const BOOL: u32 = 7;
pub const STRING: u32 = 8;
pub const ARRAY: u32 = 9;

pub struct Raw(pub Vec<u8>);

impl Raw {
    pub fn new(tensors: usize, keys: usize) -> Self {
        Self::versioned(3, tensors, keys)
    }

    pub fn versioned(version: u32, tensors: usize, keys: usize) -> Self {
        Self(b"GGUF".into()).u32(version).count(tensors).count(keys)
    }

    pub fn bytes(mut self, bytes: &[u8]) -> Self {
        self.0.extend(bytes);
        self
    }

    pub fn u32(self, number: u32) -> Self {
        self.bytes(&number.to_le_bytes())
    }

    pub fn count(self, count: usize) -> Self {
        self.bytes(&(count as u64).to_le_bytes())
    }

    pub fn string(self, text: impl AsRef<[u8]>) -> Self {
        self.count(text.as_ref().len()).bytes(text.as_ref())
    }

    pub fn key(self, name: impl AsRef<[u8]>, value_type: u32) -> Self {
        self.string(name).u32(value_type)
    }

    pub fn tensor(self, name: &str, shape: &[usize], type_id: u32, offset: usize) -> Self {
        let named = self.string(name).u32(shape.len() as u32);
        shape.iter().copied().fold(named, Self::count).u32(type_id).count(offset)
    }

    pub fn pad(mut self, alignment: usize) -> Self {
        self.0.resize(self.0.len().next_multiple_of(alignment), 0);
        self
    }
}
