//! llama.cpp's flags that gruffle does not have. Scripts that hold them carry over, or learn why they cannot.

pub enum LlamaFlag {
    /// A flag that cannot change a result here. The function says whether the next word is the flag's value.
    Ignored(fn(&str) -> bool),
    /// A flag that asks for the named feature, which gruffle lacks.
    Unsupported(&'static str),
}

const NO_VALUE: LlamaFlag = LlamaFlag::Ignored(|_| false);
const SWITCH: LlamaFlag = LlamaFlag::Ignored(|word| matches!(word, "on" | "off" | "auto" | "0" | "1"));
const NUMBER: LlamaFlag = LlamaFlag::Ignored(|word| word.parse::<i64>().is_ok());

/// Each entry lists the spellings of its flags, separated by spaces.
const FLAGS: &[(&str, LlamaFlag)] = &[
    ("-fa --flash-attn -co --color -mmp --mmap", SWITCH),
    ("-tb --threads-batch --threads-http --poll --prio --cache-reuse", NUMBER),
    ("--jinja -st --single-turn -e --escape --no-display-prompt --simple-io --no-perf --progress", NO_VALUE),
    ("--no-warmup --no-mmap --mlock --no-context-shift -cb --cont-batching -kvu --kv-unified", NO_VALUE),
    ("--metrics", NO_VALUE),
    (
        "-sm --split-mode -mg --main-gpu",
        LlamaFlag::Unsupported("a choice of GPUs other than by --device and --tensor-split"),
    ),
    (
        "-ot --override-tensor -nkvo --no-kv-offload",
        LlamaFlag::Unsupported("a placement other than by -ngl and --cpu-moe"),
    ),
    ("--ssl-key-file --ssl-cert-file", LlamaFlag::Unsupported("TLS without a proxy")),
    ("--api-prefix", LlamaFlag::Unsupported("routes under a prefix")),
    ("--rpc", LlamaFlag::Unsupported("a model split over several machines")),
    ("--lora --lora-scaled", LlamaFlag::Unsupported("a LoRA adapter")),
    ("--control-vector --control-vector-scaled", LlamaFlag::Unsupported("a control vector")),
    ("-mm --mmproj --image --audio", LlamaFlag::Unsupported("input other than text")),
    ("-md --model-draft -hfd --hf-repo-draft", LlamaFlag::Unsupported("speculative decoding")),
    ("--embedding --embeddings --rerank --reranking --pooling", LlamaFlag::Unsupported("embeddings")),
    ("--context-shift --keep", LlamaFlag::Unsupported("dropping text from a full context")),
    ("--prompt-cache --slot-save-path", LlamaFlag::Unsupported("a KV cache in a file")),
    ("--chat-template", LlamaFlag::Unsupported("a built-in template in place of --chat-template-file")),
    (
        "--override-kv --rope-scaling --rope-scale --rope-freq-base --rope-freq-scale --yarn-orig-ctx",
        LlamaFlag::Unsupported("settings that override the model's"),
    ),
    (
        "--samplers --mirostat --typical --dry-multiplier --xtc-probability --top-nsigma --dynatemp-range",
        LlamaFlag::Unsupported("sampling beyond penalties, top-k, top-p, min-p and temperature"),
    ),
];

pub fn find(name: &str) -> Option<&'static LlamaFlag> {
    FLAGS.iter().find(|(spellings, _)| spellings.split(' ').any(|known| known == name)).map(|(_, flag)| flag)
}
