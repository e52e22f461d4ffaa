//! The order of the sampling stages, which llama.cpp calls a sampler chain.

use crate::error::{Error, Result};

/// The stages of a chain, in their usual order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    Penalties,
    Dry,
    TopK,
    TopP,
    MinP,
    Xtc,
    Temperature,
}

impl Stage {
    pub const ALL: [Self; 7] =
        [Self::Penalties, Self::Dry, Self::TopK, Self::TopP, Self::MinP, Self::Xtc, Self::Temperature];

    /// Reads a chain in llama.cpp's names or letters.
    pub fn chain<'a>(names: impl IntoIterator<Item = &'a str>) -> Result<Vec<Self>> {
        let mut chain = Vec::new();
        for name in names {
            let Some(stage) = Self::named(name)? else { continue };
            if chain.contains(&stage) {
                return Err(Error::Invalid(format!("samplers run once each, but {name:?} comes twice")));
            }
            chain.push(stage);
        }
        Ok(chain)
    }

    /// None is a stage that gruffle lacks, and that is off by default or only tidies code completions.
    fn named(name: &str) -> Result<Option<Self>> {
        Ok(Some(match name.replace('-', "_").as_str() {
            "penalties" | "e" => Self::Penalties,
            "dry" | "d" => Self::Dry,
            "top_k" | "k" => Self::TopK,
            "top_p" | "nucleus" | "p" => Self::TopP,
            "min_p" | "m" => Self::MinP,
            "xtc" | "x" => Self::Xtc,
            "temperature" | "temp" | "t" => Self::Temperature,
            "top_n_sigma" | "s" | "adaptive_p" | "a" | "tfs_z" | "tfs" | "f" => return Ok(None),
            "typ_p" | "typ" | "typical_p" | "typical" | "y" | "infill" | "i" => return Ok(None),
            _ => return Err(Error::Invalid(format!("{name:?} is not among the supported samplers"))),
        }))
    }

    /// Whether a device draws the same tokens as this chain does. It has no DRY or XTC, and only the usual order.
    pub fn suit_a_device(chain: &[Self], is_greedy: bool) -> bool {
        chain.iter().enumerate().all(|(index, &later)| {
            !matches!(later, Self::Dry | Self::Xtc)
                && chain[..index].iter().all(|earlier| earlier.may_precede(later, is_greedy))
        })
    }

    /// Whether this stage before `later` draws the same tokens as the usual order does.
    fn may_precede(self, later: Self, is_greedy: bool) -> bool {
        let commutes = match (self, later) {
            (_, Self::Penalties) => false,
            (Self::MinP | Self::Temperature, Self::TopK) => true,
            // Every filter keeps the likeliest token.
            _ => is_greedy,
        };
        self < later || commutes
    }
}
