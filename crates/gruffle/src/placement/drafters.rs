//! Adding a drafting head or a draft model to a memory plan.

use gruffle_core::split::DeviceId;
use tracing::warn;

use super::machine::Machine;
use super::plan::MemoryPlan;
use crate::error::{Error, Result};
use crate::model::{Drafting, HeadFile, Model};
use crate::options::{Options, Speculation};

impl MemoryPlan {
    /// Plans again with the head or the draft model that the options call for, if this plan has room for drafts.
    /// `plan` makes a plan for a machine.
    ///
    /// A drafter is left out, with a warning, before it would move weights off a GPU. A head that nobody asked for by
    /// name is also left out if it is faulty or crowds the model.
    pub(super) fn with_any_drafter(
        self,
        model: &Model,
        options: &Options,
        plan: impl Fn(&Machine, &Model, &Options) -> Result<MemoryPlan>,
    ) -> Result<Self> {
        let head = wanted_head(model, options);
        if self.limits.drafts == 0 || (head.is_none() && options.draft_model.is_none()) {
            return Ok(self);
        }
        let is_on_gpu = self.placement.is_some();
        let what = if head.is_some() { "the drafting head" } else { "the draft model" };
        let (mut machine, mut confined) = (self.machine.clone(), options.clone());
        let with_head = with_wanted_head(model, options);
        if is_on_gpu && let Ok(Some(_)) = with_head {
            let (None, Some(DeviceId::Gpu(own))) = (self.split(), self.device_ids().next()) else {
                warn!(
                    "{what} is left out, since it runs only where one device has all of the model's layers"
                );
                return Ok(self);
            };
            confined = confined.tensor_split(Vec::from_iter((0..=own).map(|gpu| f64::from(gpu == own))));
        }
        if !is_on_gpu {
            machine.gpus.clear();
        }
        let is_named = options.draft_model.is_some() || options.speculations.contains(&Speculation::Head);
        let fits = |plan: &Self| {
            (is_named || plan.has_room(model, options)) && !(is_on_gpu && plan.offloads_more_than(&self))
        };
        match with_head.and_then(|with_head| plan(&machine, with_head.as_ref().unwrap_or(model), &confined)) {
            Ok(plan) if fits(&plan) => {
                return Ok(Self { overflows: self.overflows, refusal: self.refusal, ..plan });
            }
            Err(error) if !(is_on_gpu && matches!(error, Error::OutOfMemory(_))) => match is_named {
                true => return Err(error),
                false => warn!("{what} is left out: {error}"),
            },
            _ if is_on_gpu => warn!("{what} is left out, since the GPU has no room for it"),
            _ => warn!("{what} is left out, since the host has no room for it"),
        }
        Ok(self)
    }
}

/// The model with the head that the options call for, if they call for any.
pub fn with_wanted_head(model: &Model, options: &Options) -> Result<Option<Model>> {
    let with_head = wanted_head(model, options).map(|head| model.with_head(head)).transpose();
    with_head
        .map_err(|fault| Error::Model(format!("the drafting head does not suit {}: {fault}", model.name())))
}

fn wanted_head(model: &Model, options: &Options) -> Option<HeadFile> {
    match options.draft_model.as_ref().map(|file| &*file.0) {
        Some(Drafting::Head(head)) => Some(head.clone()),
        Some(Drafting::Model(_)) => None,
        None => model.own_head().filter(|_| options.wants(Speculation::Head)),
    }
}
