//! Settings as plain data: how a model is loaded, and how tokens are drawn. Nothing here opens a device.

mod builder;
mod cache_type;
mod chain;
mod device;
mod recommended;
mod sampling;
mod speculation;

pub use builder::Options;
pub(crate) use builder::PlacementOverrides;
pub use cache_type::CacheType;
pub(crate) use chain::Stage;
pub use device::{Device, Tier};
pub use sampling::Sampling;
pub use speculation::Speculation;
