//! Tables of C functions that are looked up in a shared library.

/// A C function as the host declares it, for comparing with the vendor's header.
#[derive(Clone, Copy, Debug)]
pub struct Declaration {
    /// The function's name, without the library's prefix.
    pub name: &'static str,
    /// The result and then each parameter: its type as Rust spells it, and its size.
    pub types: &'static [(&'static str, usize)],
}

/// Declares a table of functions, whose names in their library follow a prefix.
macro_rules! functions {
    ($(#[$doc:meta])* $visibility:vis struct $table:ident {
        $(fn $name:ident($($parameter:ty),* $(,)?) -> $result:ty;)*
    }) => {
        $(#[$doc])*
        #[allow(non_snake_case)]
        $visibility struct $table {
            $($visibility $name: unsafe extern "C" fn($($parameter),*) -> $result,)*
        }

        impl $table {
            #[allow(dead_code, reason = "only ROCm's headers are at hand to compare with")]
            $visibility const DECLARATIONS: &[$crate::loader::functions::Declaration] = &[$($crate::loader::functions::Declaration {
                name: stringify!($name),
                types: &[
                    (stringify!($result), size_of::<$result>()),
                    $((stringify!($parameter), size_of::<$parameter>()),)*
                ],
            }),*];

            /// The error names a function that the library lacks.
            $visibility fn load(library: &'static libloading::Library, prefix: &str) -> std::result::Result<Self, String> {
                Ok(Self {$($name: {
                    let name = format!("{prefix}{}", stringify!($name));
                    // SAFETY: the field's type is the function's declaration, and the library is never unloaded.
                    *unsafe { library.get(name.as_str()) }.map_err(|_| format!("it lacks {name}"))?
                },)*})
            }
        }
    };
}
pub(crate) use functions;
