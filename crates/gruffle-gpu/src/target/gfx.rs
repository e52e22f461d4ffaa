//! AMD's architectures.

/// An AMD architecture that has the dot product of four bytes.
#[derive(Clone, Copy, Debug)]
pub struct Gfx {
    /// The first release of ROCm that gruffle can use and that compiles for this architecture.
    pub first_rocm: (u32, u32),
    /// The lanes in a wave, as the compiler assumes them.
    pub lanes: usize,
}

/// Each row has a release of ROCm, a size of wave, and the architectures that they apply to.
const KNOWN: [((u32, u32), usize, &str); 7] = [
    ((6, 3), 64, "gfx906 gfx908 gfx90a gfx942"),
    ((7, 0), 64, "gfx950"),
    ((6, 3), 32, "gfx1011 gfx1012"),
    ((6, 3), 32, "gfx1030 gfx1031 gfx1032 gfx1033 gfx1034 gfx1035 gfx1036"),
    ((6, 3), 32, "gfx1100 gfx1101 gfx1102 gfx1103 gfx1150 gfx1151 gfx1152"),
    ((7, 0), 32, "gfx1153"),
    ((6, 3), 32, "gfx1200 gfx1201"),
];

impl Gfx {
    pub fn named(wanted: &str) -> Option<Self> {
        let (first_rocm, lanes, _) =
            KNOWN.into_iter().find(|(.., names)| names.split(' ').any(|name| name == wanted))?;
        Some(Self { first_rocm, lanes })
    }
}
