//! Adding a drafting head to a memory plan.

use tracing::warn;

use super::machine::Machine;
use super::plan::MemoryPlan;
use crate::error::{Error, Result};
use crate::model::{Drafting, HeadFile, Model};
use crate::options::{Options, Speculation};

impl MemoryPlan {
    /// Plans again with the head that the options call for, if there is one and this plan verifies drafts. `plan` makes
    /// a plan for a machine.
    ///
    /// A head that nobody asked for by name is left out, with a warning, if it is faulty or has no room.
    pub(super) fn with_any_head(
        self,
        model: &Model,
        options: &Options,
        plan: impl Fn(&Machine, &Model) -> Result<MemoryPlan>,
    ) -> Result<Self> {
        let Some(head) = wanted_head(model, options).filter(|_| self.limits.drafts > 0) else {
            return Ok(self);
        };
        let cpu_alone = Machine { gpus: Vec::new(), ..self.machine.clone() };
        let with_head = model
            .with_head(head)
            .map_err(|fault| {
                Error::Model(format!("the drafting head does not suit {}: {fault}", model.name()))
            })
            .and_then(|model| plan(&cpu_alone, &model));
        let is_named = options.draft_model.is_some() || options.speculations.contains(&Speculation::Head);
        match with_head {
            Ok(plan) if is_named || plan.has_room(model, options) => {
                return Ok(Self { overflows: self.overflows, refusal: self.refusal, ..plan });
            }
            Err(error) if is_named => return Err(error),
            Ok(_) => warn!("the drafting head is left out, since the host has no room for it"),
            Err(error) => warn!("the drafting head is left out: {error}"),
        }
        Ok(self)
    }
}

fn wanted_head(model: &Model, options: &Options) -> Option<HeadFile> {
    match options.draft_model.as_ref().map(|file| &*file.0) {
        Some(Drafting::Head(head)) => Some(head.clone()),
        Some(Drafting::Model(_)) => None,
        None => model.own_head().filter(|_| options.wants(Speculation::Head)),
    }
}
