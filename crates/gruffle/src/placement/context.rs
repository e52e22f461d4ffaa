//! Choosing the context, where the options name none.

use gruffle_core::PAGE_TOKENS;
use tracing::warn;

use super::drafting::check_drafters;
use super::fit;
use super::limits::{LEAST_CONTEXT, default_contexts, without_giving_way};
use super::machine::Machine;
use super::plan::MemoryPlan;
use crate::error::{Error, Result};
use crate::model::Model;
use crate::options::{Options, Speculation};

/// A context that is found by a search is a multiple of this, or else the longest that was allowed.
const CONTEXT_UNIT: usize = 4 * PAGE_TOKENS;
/// A context that must be cut anyway gives up at most one part in so many, to keep more sequences or longer steps.
const THROUGHPUT_PARTS: usize = 8;

impl Machine {
    /// Plans a model for this machine. Fails with [`Error::OutOfMemory`] if it does not fit in any way that the
    /// options allow.
    pub fn plan(&self, model: &Model, options: &Options) -> Result<MemoryPlan> {
        let plan = self.plan_with_any_drafts(model, options)?;
        check_drafters(model, options)?;
        plan.with_any_drafter(model, options, Self::plan_with_some_context)
    }

    /// Plans with room for drafts, and without any head or draft model. That room must move no weights off a GPU, and
    /// unless drafts were asked for it must not crowd the model either.
    fn plan_with_any_drafts(&self, model: &Model, options: &Options) -> Result<MemoryPlan> {
        let is_asked_for = options.demand_drafts();
        let options = &Options { draft_model: None, ..options.clone() };
        let drafting = self.plan_with_some_context(model, options);
        let is_settled = |plan: &MemoryPlan| {
            plan.limits.drafts == 0 || (!plan.overflows && (is_asked_for || plan.has_room(model, options)))
        };
        if drafting.as_ref().map_or(is_asked_for, is_settled) {
            return drafting;
        }
        let plain = self.plan_with_some_context(model, &options.clone().speculation(Speculation::Off))?;
        let crowds = |plan: &MemoryPlan| plan.context() < plain.context() || (plan.swaps() && !plain.swaps());
        let is_no_worse =
            |plan: &MemoryPlan| !plan.offloads_more_than(&plain) && (is_asked_for || !crowds(plan));
        Ok(drafting.ok().filter(is_no_worse).unwrap_or_else(|| {
            warn!("speculative decoding is off, since there is no room for it");
            plain
        }))
    }

    fn plan_with_some_context(&self, model: &Model, options: &Options) -> Result<MemoryPlan> {
        if options.context.is_some() {
            return self.plan_as_given(model, options);
        }
        let (least, most) = default_contexts(options, model.trained_context()).into_inner();
        let with_context = |tokens| options.clone().context(tokens);
        if let Some(plan) = self.fit_with_room_to_spare(model, &with_context(most)) {
            return Ok(plan);
        }
        match self.plan_as_given(model, &with_context(least)) {
            Ok(plan) if plan.overflows => Ok(plan),
            Ok(plan) => Ok(self.with_longer_context(model, options, least, most).unwrap_or(plan)),
            // A default must not keep a model from running.
            Err(Error::OutOfMemory(_)) => {
                let fit = |tokens| self.fit_with_room_to_spare(model, &with_context(tokens));
                let plan = longest(least, |tokens| fit(tokens).is_some()).and_then(fit);
                plan.map_or_else(|| self.plan_as_given(model, &with_context(least.min(LEAST_CONTEXT))), Ok)
            }
            Err(error) => Err(error),
        }
    }

    /// The plan whose context is the longest that fits, less what it pays for sequences and longer steps.
    fn with_longer_context(
        &self,
        model: &Model,
        options: &Options,
        least: usize,
        most: usize,
    ) -> Option<MemoryPlan> {
        let giving_way = |tokens| self.fit_with_room_to_spare(model, &options.clone().context(tokens));
        let limit = longest(most, |tokens| tokens <= least || giving_way(tokens).is_some())?;
        let enough = least.max((limit - limit / THROUGHPUT_PARTS).next_multiple_of(CONTEXT_UNIT).min(limit));
        let plan = giving_way(enough)?;
        let fit =
            |tokens| self.fit_with_room_to_spare(model, &without_giving_way(options, &plan.limits, tokens));
        let longer = longest(limit, |tokens| tokens <= enough || fit(tokens).is_some());
        Some(longer.filter(|&tokens| tokens > enough).and_then(fit).unwrap_or(plan))
    }

    fn fit_with_room_to_spare(&self, model: &Model, options: &Options) -> Option<MemoryPlan> {
        self.fit(model, options).filter(MemoryPlan::spares_the_host)
    }
}

impl MemoryPlan {
    /// Finds the longest context, up to the trained one, that fits the plan's devices with no more in host memory
    /// than the options ask for. It is a multiple of 256 or the trained context, and `None` if no context fits.
    pub fn longest_context(&self, model: &Model, options: &Options) -> Option<usize> {
        let fits =
            |tokens| self.machine.fit(model, &options.clone().context(tokens).suited_to(model)).is_some();
        longest(model.trained_context(), fits)
    }

    /// Whether the plan neither swaps nor is cramped.
    pub(super) fn has_room(&self, model: &Model, options: &Options) -> bool {
        !self.swaps() && !self.is_cramped(model, options)
    }

    /// Whether the context is shorter than any default should be, because nothing longer fits.
    pub(crate) fn is_cramped(&self, model: &Model, options: &Options) -> bool {
        options.context.is_none()
            && self.context() < *default_contexts(options, model.trained_context()).start()
    }

    /// Whether this plan for the model and the options has all the memory that it needs: it leaves no more on the host
    /// than they ask for, has no less than their usual context, and fits the host without swapping.
    pub fn is_roomy(&self, model: &Model, options: &Options) -> bool {
        !(self.overflows || self.swaps() || self.is_cramped(model, &options.clone().suited_to(model)))
    }
}

/// A binary search for the longest context of up to `most` tokens that fits.
fn longest(most: usize, fits: impl Fn(usize) -> bool) -> Option<usize> {
    let context = |units: usize| (units * CONTEXT_UNIT).min(most);
    let fitting = fit::first(most.div_ceil(CONTEXT_UNIT), |fewer| Ok(!fits(context(fewer + 1)))).ok()?;
    (fitting > 0).then(|| context(fitting))
}
