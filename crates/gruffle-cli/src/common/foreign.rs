//! llama.cpp's flags that gruffle does not have. Scripts that hold them carry over, or learn why they cannot.

pub enum Foreign {
    /// It cannot change a result here. The function says whether the next word is its value.
    Idle(fn(&str) -> bool),
    /// It asks for this feature.
    Lacking(&'static str),
}

const NO_VALUE: Foreign = Foreign::Idle(|_| false);
const SWITCH: Foreign = Foreign::Idle(|word| matches!(word, "on" | "off" | "auto" | "0" | "1"));
const NUMBER: Foreign = Foreign::Idle(|word| word.parse::<i64>().is_ok());

/// Spellings, with spaces between them.
const FLAGS: &[(&str, Foreign)] = &[
    ("-fa --flash-attn -co --color -mmp --mmap", SWITCH),
    ("-tb --threads-batch --threads-http --poll --prio --cache-reuse", NUMBER),
    ("--jinja -st --single-turn -e --escape --no-display-prompt --simple-io --no-perf --progress", NO_VALUE),
    ("--no-warmup --no-mmap --mlock --no-context-shift -cb --cont-batching -kvu --kv-unified", NO_VALUE),
    ("--metrics", NO_VALUE),
    (
        "-sm --split-mode -mg --main-gpu",
        Foreign::Lacking("a choice of GPUs other than by --device and --tensor-split"),
    ),
    (
        "-ot --override-tensor -nkvo --no-kv-offload",
        Foreign::Lacking("a placement other than by -ngl and --cpu-moe"),
    ),
    ("--ssl-key-file --ssl-cert-file", Foreign::Lacking("TLS without a proxy")),
    ("--api-prefix", Foreign::Lacking("routes under a prefix")),
    ("--rpc", Foreign::Lacking("a model split over several machines")),
    ("--lora --lora-scaled", Foreign::Lacking("a LoRA adapter")),
    ("--control-vector --control-vector-scaled", Foreign::Lacking("a control vector")),
    ("-mm --mmproj --image --audio", Foreign::Lacking("input other than text")),
    ("-md --model-draft -hfd --hf-repo-draft", Foreign::Lacking("speculative decoding")),
    ("--embedding --embeddings --rerank --reranking --pooling", Foreign::Lacking("embeddings")),
    ("--context-shift --keep", Foreign::Lacking("dropping text from a full context")),
    ("--prompt-cache --slot-save-path", Foreign::Lacking("a KV cache in a file")),
    ("--chat-template", Foreign::Lacking("a built-in template in place of --chat-template-file")),
    (
        "--override-kv --rope-scaling --rope-scale --rope-freq-base --rope-freq-scale --yarn-orig-ctx",
        Foreign::Lacking("settings that override the model's"),
    ),
    (
        "--samplers --mirostat --typical --dry-multiplier --xtc-probability --top-nsigma --dynatemp-range",
        Foreign::Lacking("sampling beyond penalties, top-k, top-p, min-p and temperature"),
    ),
];

pub fn find(name: &str) -> Option<&'static Foreign> {
    FLAGS.iter().find(|(spellings, _)| spellings.split(' ').any(|known| known == name)).map(|(_, flag)| flag)
}
