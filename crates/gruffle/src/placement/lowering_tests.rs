//! Whatever a plan accepts, every kind of GPU has kernels for.

use std::{env, fs};

use gruffle_core::split::{DeviceId, Partition};
use gruffle_gpu::Target;
use gruffle_gpu::offline::kernels_of_partition;
use gruffle_gpu::target::{Chip, MemoryKind, Properties};

use super::tests::machine;
use crate::model::Model;
use crate::model::synthetic::hollow;
use crate::options::Options;

fn targets() -> [Target; 7] {
    let amd = |arch: &str, lanes| Chip::Amd { arch: arch.into(), lanes };
    let nvidia =
        [(61, 20), (75, 40), (86, 82), (90, 132), (120, 170)].map(|(arch, sms)| (Chip::Nvidia(arch), sms));
    let [a, b, c, d, e] = nvidia;
    [a, b, c, d, e, (amd("gfx1100", 32), 96), (amd("gfx942", 64), 304)].map(|(chip, sm_count)| {
        let memory_kind = MemoryKind::Dedicated;
        Properties { name: String::new(), chip, memory: 0, memory_kind, sm_count }.target(None).unwrap()
    })
}

/// The plans are a server's: on a card that holds the model, and on a small one.
fn lowers_everywhere(model: &Model, target: Target) {
    for gibibytes in [2048.0, 8.0] {
        let mut machine = machine(&[gibibytes], 4096);
        machine.gpus[0].target = target;
        let plan = machine.plan(model, &Options::default().serving().suited_to(model)).unwrap();
        let split = plan.split();
        let cached = plan.expert_cache().map(|cache| Partition::cached(&plan.program, cache));
        let whole = cached.unwrap_or_else(|| Partition::whole(&plan.program));
        let partition = split.as_ref().map_or(&whole, |split| &split.partitions()[&DeviceId::Gpu(0)]);
        for kernel in kernels_of_partition(partition, &plan.limits, true, &target).unwrap() {
            assert!(kernel.shared_bytes <= target.shared_bytes, "{} on {}", kernel.name, target.arch);
        }
    }
}

#[test]
fn the_widest_rows_and_heads_lower_on_every_kind_of_gpu() {
    for (name, target) in ["mistral-24b", "gemma4-26b-a4b", "glm4.7-flash"].into_iter().cycle().zip(targets())
    {
        lowers_everywhere(&hollow(name), target);
    }
}

#[test]
#[ignore = "needs a folder of GGUF files in GRUFFLE_MODELS, whose weights are not read"]
fn each_model_in_a_folder_lowers_on_every_kind_of_gpu() {
    let folder = env::var_os("GRUFFLE_MODELS").expect("GRUFFLE_MODELS is not set");
    let paths = Vec::from_iter(fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()));
    assert!(!paths.is_empty(), "the folder is empty");
    for path in paths {
        println!("{}", path.display());
        let model = Model::open(&path).unwrap();
        targets().into_iter().for_each(|target| lowers_everywhere(&model, target));
    }
}
