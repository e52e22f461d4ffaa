//! Plans for machines that are made up.

use gruffle_core::split::{DeviceId, Offload, Placement};
use gruffle_cpu::Cpu;
use gruffle_gpu::device::Bus;
use gruffle_gpu::{Target, Tier};

use super::machine::{GpuBudget, HostMemory, Machine};
use super::plan::MemoryPlan;
use crate::error::Result;
use crate::model::synthetic::hollow;
use crate::options::{Device, Options, Speculation};

const GIB: usize = 1 << 30;
const DENSE: &str = "llama3-8b:q4_k_m";
const EXPERTS: &str = "qwen3-30b-a3b:q4_k_m";

pub(super) fn machine(rooms: &[f64], host: usize) -> Machine {
    let budget = |(index, gibibytes): (usize, &f64)| GpuBudget {
        device: Device::Cuda(index),
        target: Target::new(Tier::Mma, 28),
        room: (gibibytes * GIB as f64) as usize,
        is_unified: false,
        bus: Bus::with_rate(25e9),
    };
    let host = HostMemory { available: host * GIB, total: (host + 4) * GIB };
    Machine { gpus: rooms.iter().enumerate().map(budget).collect(), cpu: Cpu::new(Some(8)).unwrap(), host }
}

fn try_plan(model: &str, machine: &Machine, options: Options) -> Result<MemoryPlan> {
    let plan = machine.plan(&hollow(model), &options)?;
    for gpu in plan.devices().iter().filter(|part| part.device != "cpu") {
        assert!(gpu.total_bytes <= gpu.room_bytes, "{gpu:?}");
    }
    Ok(plan)
}

fn plan(model: &str, rooms: &[f64], options: Options) -> MemoryPlan {
    try_plan(model, &machine(rooms, 64), options).unwrap()
}

fn refusal(model: &str, machine: &Machine, options: Options) -> String {
    try_plan(model, machine, options).unwrap_err().to_string()
}

fn placement(plan: &MemoryPlan) -> &Placement {
    plan.placement.as_ref().unwrap()
}

#[test]
fn a_model_that_fits_one_gpu_takes_only_that() {
    let plan = plan(DENSE, &[24.0, 24.0], Options::default());
    assert_eq!(
        (placement(&plan).offload, &placement(&plan).gpu_layers[..]),
        (Offload::default(), &[32, 0][..])
    );
    assert!(plan.split().is_none() && plan.remarks().is_empty());
    assert_eq!((plan.devices()[0].cache_bytes, plan.limits.tokens), (16 * GIB, 4096));
}

#[test]
fn a_drafter_is_counted_and_is_dropped_before_it_moves_weights_off_the_gpu() {
    let given = Options::default().context(4096).step_tokens(512);
    let drafts = |rooms: &[f64]| plan(DENSE, rooms, given.clone()).limits.drafts;
    assert_eq!([&[][..], &[24.0], &[4.0, 4.0]].map(drafts), [7; 3]);

    let gibibytes = |plan: &MemoryPlan| plan.devices()[0].total_bytes as f64 / GIB as f64;
    let with_draft_model = given.clone().draft_model(hollow("llama3-1b:q4_k_m"));
    for (model, options) in [("qwen35-9b:q4_k_m", given.clone()), (DENSE, with_draft_model)] {
        let has_drafter =
            |plan: &MemoryPlan| plan.program.head().is_some() || plan.beside.draft_model.is_some();
        let lookups = given.clone().speculation(Speculation::Lookup);
        let [without, with] = [lookups, options.clone()].map(|options| plan(model, &[24.0], options));
        assert!(has_drafter(&with) && gibibytes(&with) > gibibytes(&without) + 0.1);
        let tight = plan(model, &[gibibytes(&without) + 0.01], options);
        assert!(!has_drafter(&tight) && tight.split().is_none() && tight.limits.drafts == 7);
    }
    let plain = plan("qwen35-9b:q4_k_m", &[24.0], given.clone().speculation(Speculation::Off));
    for kind in [Speculation::Auto, Speculation::Lookup, Speculation::Head] {
        let tighter = plan("qwen35-9b:q4_k_m", &[gibibytes(&plain) + 0.001], given.clone().speculation(kind));
        assert!(tighter.limits.drafts == 0 && tighter.split().is_none(), "{kind:?}");
    }
}

#[test]
fn a_server_keeps_its_head_on_the_cards_that_people_run_it_on() {
    for (model, room) in
        [("qwen35-27b:q4_k_m", 23.0), ("qwen35-35b-a3b:q4_k_m", 31.0), ("qwen35-9b:q4_k_m", 11.0)]
    {
        let plan = plan(model, &[room], Options::default().serving());
        assert!(plan.program.head().is_some() && plan.limits.drafts == 7, "{model}");
    }
}

#[test]
fn a_head_runs_on_whichever_gpu_holds_the_whole_model() {
    let head_on = |rooms: &[f64], options: Options| {
        let plan = plan("qwen35-9b:q4_k_m", rooms, options.context(4096).step_tokens(512));
        plan.program.head().map(|_| Vec::from_iter(plan.device_ids()))
    };
    let second = Some(vec![DeviceId::Gpu(1)]);
    assert_eq!(head_on(&[24.0, 24.0], Options::default().tensor_split([0.0, 1.0])), second);
    assert_eq!(head_on(&[0.0, 24.0], Options::default()), second);
    assert_eq!(head_on(&[24.0, 24.0], Options::default().tensor_split([1.0, 1.0])), None);
}

#[test]
fn drafts_that_nobody_asked_for_never_crowd_the_model() {
    let model = hollow("qwen35-27b:q4_k_m");
    let plan = |available, total, options: &Options| {
        Machine { host: HostMemory { available, total }, ..machine(&[], 0) }.plan(&model, options)
    };
    let given = Options::default().serving().context(4096);
    let ample = 64 * GIB;
    let needed = plan(ample, ample, &given.clone().speculation(Speculation::Off)).unwrap().host_bytes();
    for (available, total, drafts) in
        [(needed, needed, 0), (needed, ample, 0), (GIB, ample, 7), (ample, ample, 7)]
    {
        assert_eq!(plan(available, total, &given).unwrap().limits.drafts, drafts, "{available} of {total}");
    }
    assert!(plan(needed, needed, &given.clone().speculation(Speculation::Lookup)).is_err());
    let least =
        plan(ample, ample, &given.context(32_768).speculation(Speculation::Off)).unwrap().host_bytes();
    assert_eq!(plan(least, least, &Options::default().serving()).unwrap().context(), 32_768);
}

#[test]
fn experts_go_first_and_no_more_of_them_than_must() {
    let plan = plan(EXPERTS, &[8.0], Options::default().expert_cache(0));
    let (Placement { offload, streamed, .. }, gpu) = (placement(&plan), &plan.devices()[0]);
    assert_eq!((offload.matrices, offload.layers, *streamed, plan.limits.tokens), (0, 0, 48, 4096));
    assert!(plan.remarks()[0].contains(&format!("the experts of the first {} layers", offload.experts)));
    let layer_bytes = plan.devices()[1].weight_bytes / offload.experts;
    assert!(gpu.room_bytes - gpu.total_bytes < layer_bytes * 11 / 10, "{gpu:?}");
}

#[test]
fn experts_that_do_not_fit_one_gpu_get_a_cache_of_all_the_room_that_is_left() {
    let plan = plan(EXPERTS, &[8.0], Options::default());
    let (cache, gpu) = (plan.expert_cache().unwrap(), &plan.devices()[0]);
    assert!(cache.layers == 48 && cache.bytes > 5 * GIB && gpu.room_bytes - gpu.total_bytes < 16 << 20);
    assert!(plan.overflows && plan.split().is_none() && plan.limits.drafts > 0);
    assert!(plan.remarks()[0].contains("caches the most used"), "{:?}", plan.remarks());

    let cache = |rooms: &[f64], host, options| {
        try_plan(EXPERTS, &machine(rooms, host), options).unwrap().expert_cache()
    };
    let usual = Options::default;
    // Fewer layers are cached if most experts fit, or if the host cannot hold all twice.
    assert!((3..20).contains(&cache(&[18.0], 64, usual()).unwrap().layers));
    assert!((37..48).contains(&cache(&[8.0], 34, usual()).unwrap().layers));
    assert_eq!(cache(&[24.0], 64, usual().cpu_experts(99).expert_cache(GIB)).unwrap().bytes, GIB);
    assert_eq!(cache(&[24.0], 64, usual().cpu_experts(10).expert_cache(GIB)).unwrap().layers, 10);
    assert!(cache(&[18.0], 64, usual().expert_cache(GIB)).unwrap().layers < 12);
    let named = |(layers, bytes)| {
        let options = usual().serving().context(8192).cpu_experts(layers).expert_cache(bytes);
        let plan = self::plan(EXPERTS, &[48.0], options);
        (plan.expert_cache().is_some(), plan.overflows, plan.sequences() > 4)
    };
    assert_eq!(named((9, 1 << 20)), (false, false, true));
    assert_eq!([(9, 99 * GIB), (1, 4 * GIB)].map(named), [(true, false, true); 2]);
    for options in [usual().deterministic(true), usual().streaming(false), usual().cpu_experts(1)] {
        assert_eq!(cache(&[8.0], 64, options), None);
    }
    assert_eq!([cache(&[8.0], 24, usual()), cache(&[6.0, 6.0], 64, usual())], [None; 2]);
}

#[test]
fn matrices_go_before_caches_and_the_context_is_never_cut() {
    let offload = |room| {
        let plan = plan(DENSE, &[room], Options::default().context(32_768));
        assert_eq!(plan.limits.context, 32_768);
        placement(&plan).offload
    };
    let (roomy, tight) = (offload(8.0), offload(3.0));
    assert!((1..32).contains(&roomy.matrices) && roomy.layers == 0, "{roomy:?}");
    assert!(tight.matrices == 32 && (1..32).contains(&tight.layers), "{tight:?}");
}

#[test]
fn a_server_takes_fewer_sequences_before_any_weight_leaves_the_gpu() {
    let serving = || Options::default().serving().context(8192);
    let plan = plan(DENSE, &[8.0], serving());
    assert_eq!((plan.overflows, plan.limits.sequences, plan.limits.pages), (false, 16, 256));
    let given = self::plan(DENSE, &[8.0], serving().sequences(64).cache_tokens(32_768));
    assert_eq!((given.overflows, given.limits.sequences, given.limits.pages), (true, 64, 512));
    assert_eq!(self::plan(DENSE, &[6.5], serving().sequences(256)).limits.sequences, 256);
}

#[test]
fn the_default_context_is_the_trained_one_or_else_the_longest_that_fits() {
    for options in [Options::default(), Options::default().serving()] {
        assert_eq!(plan(DENSE, &[24.0], options.clone()).context(), 131_072);
        assert_eq!(plan(DENSE, &[], options.clone()).context(), 131_072);
        let cut = plan(DENSE, &[16.0], options.clone());
        let gpu = &cut.devices()[0];
        // Each of the 32 layers' caches grows by one of the driver's pages of 2 MiB at a time.
        assert!(!cut.overflows && gpu.room_bytes - gpu.total_bytes < 64 << 20, "{gpu:?}");
        assert_eq!((cut.step_tokens(), cut.sequences()), (4096, if options.serving { 64 } else { 1 }));
        let on_the_cpu = try_plan(DENSE, &machine(&[], 16), options.clone()).unwrap();
        assert!((14 * GIB - (33 << 20)..=14 * GIB).contains(&on_the_cpu.host_bytes()));
        assert_eq!(plan(DENSE, &[24.0], options.cache_tokens(5000)).context(), 5000);
    }
}

#[test]
fn idle_sequences_do_not_take_the_room_of_a_default_context() {
    let (model, options) = ("gpt-oss-20b:mxfp4", Options::default().serving());
    let plan = plan(model, &[15.3], options.clone());
    let longest = plan.longest_context(&hollow(model), &options).unwrap();
    assert!(longest < 131_072 && plan.context() >= longest / 8 * 7, "{} of {longest}", plan.context());
    assert!(!plan.overflows && plan.step_tokens() > 512);
}

#[test]
fn weights_give_way_to_the_least_default_context_unless_the_options_forbid_it() {
    for (options, room, least) in
        [(Options::default(), 5.5, 8192), (Options::default().serving(), 8.0, 32_768)]
    {
        let free = plan(DENSE, &[room], options.clone());
        assert_eq!((free.context(), free.overflows), (least, true));
        let options = options.gpu_layers(99);
        let held = plan(DENSE, &[room], options.clone());
        assert!(held.is_cramped(&hollow(DENSE), &options) && !held.overflows);
        assert_eq!(Some(held.context()), held.longest_context(&hollow(DENSE), &options));
    }
}

#[test]
fn a_host_too_small_for_a_servers_least_context_gets_a_shorter_one() {
    let context = |available, total| {
        let host = HostMemory { available: available * GIB, total: total * GIB };
        try_plan(DENSE, &Machine { host, ..machine(&[], 0) }, Options::default().serving()).unwrap().context()
    };
    assert!((16_384..32_768).contains(&context(8, 8)), "{}", context(8, 8));
    assert_eq!([context(4, 8), context(4, 16)], [8192, 32_768]);
}

#[test]
fn further_gpus_fill_before_the_host() {
    let plan = plan(EXPERTS, &[12.0, 1.0, 12.0, 12.0], Options::default().context(8192));
    let layers = &placement(&plan).gpu_layers;
    assert!(!plan.overflows && layers[0] > 24 && layers[2] > 0 && layers[3] == 0, "{layers:?}");
}

#[test]
fn the_logits_go_to_a_gpu_with_room_and_a_share_when_every_layer_is_on_the_cpu() {
    let long = || Options::default().context(131_072);
    assert_eq!(plan(DENSE, &[0.1, 1.2], long()).device(), Device::Cuda(1));
    assert_eq!(plan(DENSE, &[24.0, 1.2], long().tensor_split([0.0, 1.0])).device(), Device::Cuda(1));
}

#[test]
fn a_gpu_that_is_of_no_use_is_passed_over_with_the_reason() {
    let plan = plan(DENSE, &[0.5], Options::default());
    assert!(plan.device() == Device::Cpu && plan.remarks()[0].contains("room for 512 MiB"));
}

#[test]
fn the_overrides_are_obeyed() {
    let placed = |model, rooms: &[f64], options| placement(&plan(model, rooms, options)).clone();
    let (options, two) = (Options::default, [Device::Cuda(0), Device::Cuda(1)]);
    assert_eq!(placed(DENSE, &[80.0], options().gpu_layers(20)).offload.matrices, 12);
    assert_eq!(
        placed(DENSE, &[80.0], options().gpu_layers(99).cpu_experts(usize::MAX)).offload,
        Offload::default()
    );
    assert_eq!(placed(EXPERTS, &[80.0], options().cpu_experts(5)).offload.experts, 5);
    assert_eq!(placed(EXPERTS, &[8.0], options().gpu_layers(99).cpu_experts(usize::MAX)).offload.experts, 48);
    assert_eq!(placed(EXPERTS, &[8.0], options().streaming(false)).streamed, 0);
    assert_eq!(placed(DENSE, &[80.0; 3], options().tensor_split([3.0, 1.0])).gpu_layers, [24, 8, 0]);
    assert_eq!(placed(DENSE, &[8.0, 24.0], options().devices(two)).gpu_layers, [8, 24]);
}

#[test]
fn a_tensor_split_shares_what_stays_on_the_gpus() {
    for (model, room) in [(EXPERTS, 6.0), (DENSE, 3.0)] {
        let plan = plan(model, &[room, room], Options::default().tensor_split([1.0, 1.0]));
        assert!(plan.overflows);
        for gpu in &plan.devices()[..2] {
            assert!(gpu.total_bytes > gpu.room_bytes / 4 * 3, "{gpu:?}");
        }
    }
}

#[test]
fn unified_memory_is_one_budget_and_never_streams() {
    let mut machine = machine(&[15.0], 16);
    machine.gpus[0].is_unified = true;
    let fitting = try_plan(DENSE, &machine, Options::default()).unwrap();
    assert!(!fitting.overflows && (13 * GIB..=14 * GIB).contains(&fitting.host_bytes()));
    let larger = try_plan(EXPERTS, &machine, Options::default()).unwrap();
    assert!(larger.swaps() && !larger.streams());
    let message = refusal("llama3-70b:q4_k_m", &machine, Options::default());
    assert!(message.contains("of host memory"), "{message}");
}

#[test]
fn streaming_takes_only_the_host_memory_that_is_free() {
    let streamed = |host| {
        let plan = try_plan(EXPERTS, &machine(&[8.0], host), Options::default()).unwrap();
        (placement(&plan).streamed, plan.swaps())
    };
    assert!(matches!(streamed(20), (1..30, false)), "{:?}", streamed(20));
    // This fits only once the GPU needs no room for streaming.
    assert_eq!([streamed(12), streamed(10)], [(0, false), (0, true)]);
}

#[test]
fn steps_too_short_to_pay_for_streaming_get_none() {
    let plan = plan(EXPERTS, &[8.0], Options::default().expert_cache(0).step_tokens(64));
    let pinned = plan.usages[&DeviceId::Gpu(0)].pinned;
    // Only staging buffers are pinned, where one layer of experts would take over 300 MiB.
    assert!(!plan.streams() && pinned < 32 << 20, "{pinned}");
}

#[test]
fn a_slower_bus_streams_only_longer_steps() {
    let mut machine = machine(&[8.0], 64);
    let stream_from = |machine: &Machine| {
        placement(&try_plan(EXPERTS, machine, Options::default().expert_cache(0)).unwrap()).stream_from
    };
    let fast = stream_from(&machine);
    machine.gpus[0].bus = Bus::with_rate(25e9 / 4.0);
    assert!((50..200).contains(&fast) && stream_from(&machine).abs_diff(4 * fast) < 4, "{fast}");
}

#[test]
fn the_longest_context_fits_and_a_longer_one_does_not() {
    let (model, options) = (hollow(DENSE), Options::default());
    let longest = plan(DENSE, &[5.5], options.clone()).longest_context(&model, &options).unwrap();
    assert_eq!(
        [0, 256].map(|more| plan(DENSE, &[5.5], options.clone().context(longest + more)).overflows),
        [false, true]
    );
    assert_eq!(plan(DENSE, &[4.0], options.clone()).longest_context(&model, &options), None);
}

#[test]
fn what_cannot_fit_is_refused_with_the_sizes_and_a_remedy() {
    let options = Options::default;
    for (message, parts) in [
        (
            refusal(DENSE, &machine(&[4.0], 64), options().gpu_layers(99)),
            ["GiB on cuda:0", "4.00 GiB", "without -ngl"],
        ),
        (
            refusal(DENSE, &machine(&[0.5], 64), options().device(Device::Cuda(0))),
            ["MiB on cuda:0", "room for 512 MiB", "--device cpu"],
        ),
        (
            refusal(EXPERTS, &machine(&[], 8), options()),
            ["GiB of host memory", "has 12.00 GiB", "try a smaller file"],
        ),
        (
            refusal(EXPERTS, &machine(&[4.0], 4), options()),
            ["GiB of host memory", "has 8.00 GiB", "try a smaller file"],
        ),
        (
            refusal(DENSE, &machine(&[9.0], 64), options().tensor_split([1.0, 1.0])),
            ["split", "GPU 2", "only 1"],
        ),
        (
            refusal(DENSE, &machine(&[], 64), options().context(1 << 24)),
            ["2048.00 GiB of cache", "(-c)", "-ctk"],
        ),
        (
            refusal(DENSE, &machine(&[], 64), options().tensor_split([f64::NAN])),
            ["split", "must be", "finite"],
        ),
    ] {
        assert!(parts.iter().all(|part| message.contains(part)), "{message}");
    }
}
