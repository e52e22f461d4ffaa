//! Structs that exist in both languages: kernels' arguments, and the records in a step's description.
//!
//! Rust fills such a struct by its fields' names, and the kernel's source asserts the offset and size of each
//! field under the same name. So two fields that are swapped or renamed on either side do not compile.

use std::fmt::{Display, Write};

/// Takes the C++ path of one number in a struct, such as `.matrix.slabs`, and the number's bytes.
pub type Visitor<'a> = dyn FnMut(&dyn Display, &[u8]) + 'a;

/// A Rust value whose type has a twin in C++.
pub trait Twin: Send + Sync {
    /// Visits each number in the value, in the order of their declaration.
    fn visit(&self, path: &dyn Display, visitor: &mut Visitor);

    /// The value as C++ lays it out.
    fn to_bytes(&self) -> Vec<u8> {
        let mut all = Vec::with_capacity(256);
        let mut alignment = 1;
        self.visit(&"", &mut |_, bytes| {
            all.resize(all.len().next_multiple_of(bytes.len()), 0);
            all.extend_from_slice(bytes);
            alignment = alignment.max(bytes.len());
        });
        all.resize(all.len().next_multiple_of(alignment), 0);
        all
    }

    /// C++ that compiles only if the type `name` has the layout of [`Self::to_bytes`].
    fn layout_checks(&self, name: &str) -> String {
        let mut text = format!("static_assert(sizeof({name}) == {});\n", self.to_bytes().len());
        let mut end = 0_usize;
        self.visit(&"", &mut |path, bytes| {
            let (offset, size) = (end.next_multiple_of(bytes.len()), bytes.len());
            let path = path.to_string();
            let member = path.trim_start_matches('.');
            _ = writeln!(
                text,
                "static_assert(OFFSET_OF({name}, {member}) == {offset} && sizeof((({name}*)0)->{member}) == {size}, \
                 \"the host has {member} elsewhere\");"
            );
            end = offset + size;
        });
        text
    }
}

macro_rules! numbers {
    ($($kind:ty),*) => {$(
        impl Twin for $kind {
            fn visit(&self, path: &dyn Display, visitor: &mut Visitor) {
                visitor(path, &self.to_ne_bytes());
            }
        }
    )*};
}
numbers!(i32, u32, f32, i64, u64);

impl<T: Twin, const N: usize> Twin for [T; N] {
    fn visit(&self, path: &dyn Display, visitor: &mut Visitor) {
        for (index, item) in self.iter().enumerate() {
            item.visit(&format_args!("{path}[{index}]"), visitor);
        }
    }
}

/// A field whose C++ type is a template parameter, such as a GEMM's epilogue.
pub type AnyTwin = Box<dyn Twin>;

impl Twin for AnyTwin {
    fn visit(&self, path: &dyn Display, visitor: &mut Visitor) {
        (**self).visit(path, visitor);
    }
}

/// Declares structs that are [`Twin`]s. The C++ struct of the same name documents their fields.
macro_rules! twins {
    ($($(#[$attribute:meta])* struct $name:ident { $($field:ident: $kind:ty),* $(,)? })*) => {$(
        $(#[$attribute])*
        pub struct $name { $(pub $field: $kind),* }

        impl $crate::target::twin::Twin for $name {
            fn visit(&self, path: &dyn std::fmt::Display, visitor: &mut $crate::target::twin::Visitor) {
                $(self.$field.visit(&format_args!("{path}.{}", stringify!($field)), visitor);)*
            }
        }
    )*};
}
pub(crate) use twins;

/// Declares [`Twin`]s that are plain data with no padding, so that they can be copied, also as whole slices.
macro_rules! records {
    ($($(#[$attribute:meta])* struct $name:ident $fields:tt)*) => {
        $crate::target::twin::twins! {$(
            $(#[$attribute])*
            #[derive(Clone, Copy, Debug, Default, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
            #[repr(C)]
            struct $name $fields
        )*}
    };
}
pub(crate) use records;

#[cfg(test)]
mod tests {
    use super::*;

    twins! {
        struct Inner { pointer: u64 }
        struct Outer { count: i32, inner: AnyTwin, factors: [f32; 1] }
    }

    #[test]
    fn fields_are_aligned_as_in_cpp_and_checked_by_their_names() {
        let outer = Outer { factors: [1.0], inner: Box::new(Inner { pointer: 7 }), count: 3 };
        assert_eq!(bytemuck::pod_collect_to_vec::<u8, u32>(&outer.to_bytes()), [3, 0, 7, 0, 0x3f80_0000, 0]);
        let checks = outer.layout_checks("T");
        for part in ["sizeof(T) == 24", "(T, count) == 0", "(T, inner.pointer) == 8", "(T, factors[0]) == 16"]
        {
            assert!(checks.contains(part), "{checks}");
        }
    }
}
