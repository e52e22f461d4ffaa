//! The tables and the mailbox of a cache of experts, and the launches that use them: see `kernels/moe/cache.cuh`.

use gruffle_core::Result;

use super::elementwise::ElementwiseOutput;
use super::matmul::RowInput;
use crate::driver::{Address, Allocator, Fill, Pinned, Purpose};
use crate::kernel::moe::{
    AddMisses, ExpertSlots, Mailbox, MoeKernel, MoveWords, PostMisses, PostedMiss, Router,
};
use crate::kernel::{Launch, Spec};

/// The most blocks that poll for the CPU's answer.
const POLLING_BLOCKS: usize = 32;

/// The most that any cached mixture needs.
#[derive(Clone, Copy, Debug, Default)]
pub struct CacheSizes {
    pub mixtures: usize,
    pub experts: usize,
    pub top_k: usize,
    pub tokens: usize,
    pub width: usize,
}

/// The host's view of the mailbox.
#[derive(Clone, Copy, Debug)]
pub struct HostMailbox {
    pub request: Pinned,
    pub misses: Pinned,
    pub inputs: Pinned,
    pub sums: Pinned,
}

/// A request for the CPU's part of a mixture, as the mailbox holds it.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub mixture: usize,
    pub tokens: usize,
}

impl Request {
    fn to_word(self) -> u64 {
        (self.mixture as u64) << 32 | self.tokens as u64
    }

    pub fn from_word(word: u64) -> Option<Self> {
        (word != 0).then_some(Self { mixture: (word >> 32) as usize, tokens: word as u32 as usize })
    }
}

/// One mixture's misses in one step.
pub struct Posting {
    pub mixture: usize,
    pub router: Router,
    pub input: RowInput,
    /// The tokens' locations, which tell those that only pad the step.
    pub locations: Address,
    pub tokens: usize,
    pub width: usize,
    /// Whether the device counts the experts' uses, which the host does in a long step.
    pub counts_uses: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct CacheWorkspace {
    sizes: CacheSizes,
    /// Each expert's slot, by mixture.
    table: Address,
    /// How often the step has used each expert, in the order of the table, and then its number of misses.
    uses: Address,
    counters: Address,
    has_missed: Address,
    pub mailbox: HostMailbox,
    /// Where a long step shows the host a mixture's routes.
    pub routes: Pinned,
}

impl CacheWorkspace {
    pub const WHAT: &str = "the experts' tables and misses";

    pub fn allocate(sizes: CacheSizes, allocator: &mut dyn Allocator) -> Result<Self> {
        let CacheSizes { mixtures, experts, top_k, tokens, width } = sizes;
        let mut pinned = |bytes| Pinned::allocate(allocator, Self::WHAT, bytes);
        let mailbox = HostMailbox {
            request: pinned(size_of::<u64>())?,
            misses: pinned(tokens * top_k * size_of::<PostedMiss>())?,
            inputs: pinned(tokens * width * size_of::<f32>())?,
            sums: pinned(tokens * width * size_of::<f32>())?,
        };
        let routes = pinned(tokens * 2 * top_k * size_of::<f32>())?;
        let mut zeros =
            |words| allocator.allocate(Purpose::Workspace(Self::WHAT), words * size_of::<u32>(), Fill::Zeros);
        Ok(Self {
            sizes,
            table: zeros(mixtures * experts)?,
            uses: zeros(mixtures * experts + 1)?,
            counters: zeros(2)?,
            has_missed: zeros(tokens)?,
            mailbox,
            routes,
        })
    }

    /// The words in the table.
    pub fn entries(&self) -> usize {
        self.sizes.mixtures * self.sizes.experts
    }

    /// The words from one mixture to the next, in the table and in the uses.
    pub fn stride(&self) -> usize {
        self.sizes.experts
    }

    pub fn slots(&self, mixture: usize) -> ExpertSlots {
        ExpertSlots { table: word(self.table, mixture * self.stride()) }
    }

    pub fn post_misses(&self, posting: Posting) -> Launch {
        let Posting { mixture, router, input, locations, tokens, width, counts_uses } = posting;
        let arguments = PostMisses {
            router: router.arguments(),
            prologue: input.arguments(width),
            slots: self.slots(mixture),
            mailbox: self.device_mailbox(),
            locations,
            uses: if counts_uses { word(self.uses, mixture * self.stride()) } else { 0 },
            all_misses: word(self.uses, self.entries()),
            counters: self.counters,
            request: Request { mixture, tokens }.to_word(),
        };
        Launch::new(MoeKernel::PostMisses(router.kind(), input.kind()), tokens, arguments)
    }

    /// Waits for the CPU if the mixture had misses, and adds its part to the mixture's sum.
    pub fn add_misses(&self, ElementwiseOutput { address, rows, width }: ElementwiseOutput) -> Launch {
        let mailbox = self.device_mailbox();
        let arguments = AddMisses { mailbox, rows: address, tokens: rows as i32, width: width as i32 };
        Launch::new(MoeKernel::AddMisses, rows.min(POLLING_BLOCKS), arguments)
    }

    /// Replaces the table with one in pinned memory.
    pub fn set_table(&self, from: Address) -> Launch {
        move_words(MoveWords { from, to: self.table, count: self.entries() as i32, clears: 0 })
    }

    /// Moves the counts of uses and of misses to pinned memory.
    pub fn take_uses(&self, to: Address) -> Launch {
        move_words(MoveWords { from: self.uses, to, count: self.entries() as i32 + 1, clears: 1 })
    }

    fn device_mailbox(&self) -> Mailbox {
        let HostMailbox { request, misses, inputs, sums } = self.mailbox;
        let [request, misses, inputs, sums] = [request, misses, inputs, sums].map(|it| it.address);
        Mailbox { request, misses, inputs, sums, has_missed: self.has_missed }
    }
}

fn word(start: Address, index: usize) -> Address {
    start + (index * size_of::<u32>()) as Address
}

fn move_words(arguments: MoveWords) -> Launch {
    Launch::new(MoeKernel::MoveWords, (arguments.count as usize).div_ceil(Spec::THREADS), arguments)
}
