//! The engine on a GPU. Without one these show as skipped, unless `GRUFFLE_REQUIRE` names `gpu`.

#[allow(dead_code, reason = "the back end's tests use the rest")]
#[path = "../../gruffle-gpu/tests/common/mod.rs"]
mod common;

use std::collections::HashSet;
use std::process::ExitCode;
use std::sync::LazyLock;

use cudarc::driver::CudaContext;
use gruffle::gpu::Gpu;
use gruffle::{Device, Engine, Options, Request, Sampling};
use libtest_mimic::{Arguments, Failed, Trial};

fn engine(sequences: usize) -> gruffle::Result<Engine> {
    let options =
        Options::default().device(Device::Cuda(0)).sequences(sequences).context(1024).step_tokens(256);
    Engine::new(&gruffle::unstable::synthetic_model("llama3-1b:q4_k_m")?, options.prefix_reuse(false))
}

fn request(seed: u64, tokens: usize) -> Request {
    let mut sampling = Sampling::default();
    (sampling.seed, sampling.repeat_penalty) = (Some(seed), 1.1);
    Request::tokens(Vec::from_iter(1000..1040)).sampling(sampling).max_tokens(tokens).ignore_end_tokens(true)
}

fn a_seed_decides_the_text() -> Result<(), Failed> {
    let mut engine = engine(1)?;
    let mut text = |seed| engine.generate(request(seed, 40))?.map(|update| Ok(update?.text)).collect();
    let texts = (0..100).map(|_| text(1)).collect::<gruffle::Result<HashSet<String>>>()?;
    assert_eq!(texts.len(), 1);
    assert!(!texts.contains(&text(2)?));
    Ok(())
}

fn resident_kib() -> Result<usize, Failed> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).ok_or("no VmRSS")?;
    Ok(line.trim_end_matches("kB").trim().parse()?)
}

fn memory_does_not_grow_over_100_000_tokens() -> Result<(), Failed> {
    let (context, mut engine) = (CudaContext::new(0)?, engine(16)?);
    let mut generate = |requests| {
        (0..requests).try_for_each(|seed| engine.submit(request(seed, 500)).map(drop))?;
        while !engine.is_idle() {
            engine.step()?;
        }
        Ok::<_, Failed>(())
    };
    let free_after_load = context.mem_get_info()?.0;
    generate(40)?;
    let warm = resident_kib()?;
    (0..5).try_for_each(|_| generate(40))?;
    let (free, resident) = (context.mem_get_info()?.0, resident_kib()?);
    assert_eq!(free, free_after_load);
    assert!(resident <= warm + 256, "from {warm} to {resident} KiB");
    Ok(())
}

fn with_gpu(name: &str, test: fn() -> Result<(), Failed>) -> Trial {
    static GPU: common::Resource<Gpu> = LazyLock::new(|| Gpu::open(0).map_err(|error| error.to_string()));
    common::needing("gpu", &GPU, name, move |_| test())
}

fn main() -> ExitCode {
    let trials = vec![
        with_gpu("memory_does_not_grow_over_100_000_tokens", memory_does_not_grow_over_100_000_tokens),
        with_gpu("a_seed_decides_the_text", a_seed_decides_the_text),
    ];
    // One at a time, since they measure the whole process.
    libtest_mimic::run(&Arguments { test_threads: Some(1), ..Arguments::from_args() }, trials).exit_code()
}
