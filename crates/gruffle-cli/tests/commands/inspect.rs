use std::fs;

use crate::Folder;

#[cfg(target_os = "linux")]
#[test]
fn the_default_context_stays_within_ulimit() {
    let folder = Folder::new();
    folder.edit_model(|metadata| _ = metadata.insert("llama.context_length", 1 << 24));
    for limit in ["-d", "-v"] {
        let script = format!("ulimit {limit} 1048576; exec \"$0\" inspect -m m.gguf --device cpu -o json");
        let mut shell = std::process::Command::new("sh");
        let output =
            shell.args(["-c", &script, env!("CARGO_BIN_EXE_gruffle")]).current_dir(folder.path("")).output();
        let report: serde_json::Value = serde_json::from_slice(&output.unwrap().stdout).unwrap();
        let mebibytes = report["memory"]["cache_bytes"].as_u64().unwrap() >> 20;
        assert!((256..896).contains(&mebibytes), "{limit}: {mebibytes}");
    }
}

#[test]
fn the_plan_counts_the_weights_and_whole_pages_of_cache() {
    let folder = Folder::new();
    let report = folder.json("inspect -m m.gguf -c 100");
    let (matrix_weights, norm_weights) = (2 * 320 * 256 + 2 * 256 * (2 * 256 + 2 * 128 + 3 * 512), 5 * 256);
    assert_eq!(report["memory"]["weight_bytes"], matrix_weights / 32 * 34 + 4 * norm_weights);
    assert_eq!(report["memory"]["cache_bytes"], 128 * 2 * (2 * 128) * 2);
    let coded = folder.json("inspect -m m.gguf -c 100 -ctk q8_0 -ctv q8_0");
    assert_eq!(coded["memory"]["cache_bytes"], 128 * 2 * (2 * 128) / 32 * 34);
    assert_eq!(report["tensor_types"]["Q8_0"]["weights"], matrix_weights);
    assert_eq!(report["metadata"]["llama.block_count"], 2);
    let text = folder.stdout("inspect -m m.gguf --device cpu");
    assert!(text.ends_with("tokens that the model was trained for fit\n\nThis file will run.\n"), "{text}");
}

#[test]
fn the_plan_names_each_device_and_a_model_beyond_the_machine_is_refused_with_the_sizes() {
    let folder = Folder::new();
    let memory = &folder.json("inspect -m m.gguf -c 128 --device cpu --gpu-memory 8G --cpu-moe")["memory"];
    let [cpu] = &memory["devices"].as_array().unwrap()[..] else { panic!("{memory}") };
    assert_eq!((&cpu["device"], &cpu["layers"]), (&"cpu".into(), &2.into()));
    assert_eq!(cpu["cache_bytes"], memory["cache_bytes"]);
    let sequences = |flags: &str| {
        folder.json(&format!("inspect -m m.gguf --device cpu {flags}"))["memory"]["sequences"].clone()
    };
    assert_eq!([sequences(""), sequences("--serve")], [1, 8]);
    folder.refuses("run -m m.gguf -p a --device cpu -c 268435456", 1, "GiB of host memory");
}

#[test]
fn a_file_that_will_not_run_is_still_described() {
    let folder = Folder::new();
    let file = gruffle_gguf::Gguf::open(folder.path("m.gguf")).unwrap();
    let mut metadata = file.metadata().clone();
    metadata.insert("general.architecture", "rwkv7");
    gruffle_gguf::write(fs::File::create(folder.path("q.gguf")).unwrap(), &metadata, file.tensors()).unwrap();

    let report = folder.json("inspect -m q.gguf");
    assert_eq!((report["runs"].as_bool(), report["tensors"].as_array().unwrap().len()), (Some(false), 21));
    assert!(report["reason"].as_str().unwrap().contains("\"rwkv7\" is not supported"));
    folder.refuses("run -m q.gguf -p a", 1, "\"rwkv7\" is not supported");
}
