//! Shares a cache's bytes between its pools.

/// A GEMV holds a slot's index in 16 bits.
const MAX_SLOTS: usize = u16::MAX as usize;

/// The experts that compete for one pool.
#[derive(Clone, Debug)]
pub struct PoolDemand {
    /// The size of each of an expert's matrices.
    pub matrix_bytes: Vec<usize>,
    pub experts: usize,
    /// The most experts that any one mixture has.
    pub largest_mixture: usize,
}

/// The slots of each pool within so many bytes. All pools hold the same share of their experts, except that each has
/// room for a whole mixture if the bytes allow that, since a prompt may use all of one.
pub fn pool_slots(demands: &[PoolDemand], bytes: usize) -> Vec<usize> {
    const WHOLE: usize = 1 << 20;
    let slots = |share: usize, has_floor: bool| {
        let floor = move |demand: &PoolDemand| if has_floor { demand.largest_mixture } else { 0 };
        demands.iter().map(move |demand| (demand.experts * share / WHOLE).clamp(floor(demand), MAX_SLOTS))
    };
    let fits = |share, has_floor| {
        let pools = slots(share, has_floor).zip(demands);
        pools.map(|(slots, demand)| slots * demand.matrix_bytes.iter().sum::<usize>()).sum::<usize>() <= bytes
    };
    let has_floor = fits(0, true);
    let add_bit =
        |share: usize, bit: u32| Some(share + (1 << bit)).filter(|&it| it <= WHOLE && fits(it, has_floor));
    let share = (0..=WHOLE.ilog2()).rev().fold(0, |share, bit| add_bit(share, bit).unwrap_or(share));
    slots(share, has_floor).collect()
}
