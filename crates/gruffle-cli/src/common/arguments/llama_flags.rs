//! llama.cpp's flags that gruffle does not have. Scripts that hold them carry over, or learn why they cannot.

#[derive(Clone, Copy)]
pub enum LlamaFlag {
    /// A flag that cannot change a result here.
    Ignored(Takes),
    /// A flag that asks for a feature which gruffle lacks, unless its value is empty or one of the `neutral` ones.
    /// Any advice follows the feature after a colon.
    Unsupported { feature: &'static str, neutral: Option<&'static [&'static str]> },
    /// A flag that restores the default which the named flag turns off.
    Undoes(&'static str),
}

/// What follows a flag.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Takes {
    Nothing,
    /// `on`, `off` or `auto`, which older builds did not take.
    OptionalSwitch,
    Value,
}

const NO_VALUE: LlamaFlag = LlamaFlag::Ignored(Takes::Nothing);
const SWITCH: LlamaFlag = LlamaFlag::Ignored(Takes::OptionalSwitch);
const VALUE: LlamaFlag = LlamaFlag::Ignored(Takes::Value);

const fn refused(feature: &'static str) -> LlamaFlag {
    LlamaFlag::Unsupported { feature, neutral: None }
}

const fn refused_unless(neutral: &'static [&'static str], feature: &'static str) -> LlamaFlag {
    LlamaFlag::Unsupported { feature, neutral: Some(neutral) }
}

/// Each entry lists the spellings of its flags, separated by spaces. A command's own flag of that name comes first.
const FLAGS: &[(&str, LlamaFlag)] = &[
    // Threads and loading.
    ("-tb --threads-batch --threads-http --poll --poll-batch --prio --prio-batch --numa", VALUE),
    ("--cpu-strict --cpu-strict-batch -lm --load-mode -lzm --lazy-mode", VALUE),
    ("-mmp --mmap", SWITCH),
    ("--no-mmap --mlock -dio --direct-io -ndio --no-direct-io --repack -nr --no-repack --no-host", NO_VALUE),
    ("--warmup --no-warmup --check-tensors", NO_VALUE),
    (
        "-C --cpu-mask -Cr --cpu-range -Cb --cpu-mask-batch -Crb --cpu-range-batch",
        refused_unless(&[], "a choice of cores: start gruffle with taskset"),
    ),
    // Where the model comes from.
    ("-mu --model-url -dr --docker-repo", refused_unless(&[], "a download from elsewhere than Hugging Face")),
    ("-hft --hf-token", refused_unless(&[], "a token on the command line: set HF_TOKEN")),
    (
        "--embd-gemma-default --fim-qwen-1.5b-default --fim-qwen-3b-default --fim-qwen-7b-default \
         --fim-qwen-7b-spec --fim-qwen-14b-spec --fim-qwen-30b-default --gpt-oss-20b-default \
         --gpt-oss-120b-default --vision-gemma-4b-default --vision-gemma-12b-default",
        refused("a preset: name the model with -hf"),
    ),
    ("--models-memory-margin --tags", VALUE),
    ("--models-autoload", LlamaFlag::Undoes("--no-models-autoload")),
    ("--lora-init-without-apply", refused("switching a LoRA adapter on later")),
    ("--control-vector --control-vector-scaled --control-vector-layer-range", refused("a control vector")),
    // Placement.
    ("-fa --flash-attn -fit --fit", SWITCH),
    ("-kvo --kv-offload", NO_VALUE),
    ("--op-offload", LlamaFlag::Undoes("--no-op-offload")),
    (
        "-nkvo --no-kv-offload",
        refused("the whole KV cache in host memory: the memory plan moves what it must"),
    ),
    ("-ncffn --n-cpu-ffn", refused_unless(&["0"], "parts of dense layers in host memory: use -ngl")),
    ("--rpc", refused_unless(&[], "a model split over several machines")),
    // The cache.
    ("--cache-reuse -dt --defrag-thold -ctxcp --ctx-checkpoints --swa-checkpoints -cram --cache-ram", VALUE),
    (
        "-cms --checkpoint-min-step -cpent --checkpoint-every-n-tokens -sps --slot-prompt-similarity --keep",
        VALUE,
    ),
    (
        "--swa-full -kvu --kv-unified -no-kvu --no-kv-unified --cache-idle-slots --no-cache-idle-slots",
        NO_VALUE,
    ),
    ("-cb --cont-batching -nocb --no-cont-batching --no-context-shift", NO_VALUE),
    ("--cache-prompt", LlamaFlag::Undoes("--no-cache-prompt")),
    ("--context-shift", refused("dropping text from a full context")),
    ("--prompt-cache --slot-save-path", refused_unless(&[], "a KV cache in a file")),
    // Sampling.
    ("--dynatemp-exp --mirostat-lr --mirostat-ent --adaptive-decay", VALUE),
    ("-bs --backend-sampling", NO_VALUE),
    ("--mirostat", refused_unless(&["0"], "Mirostat")),
    ("--dynatemp-range", refused_unless(&["0"], "a dynamic temperature")),
    ("--typical --typical-p", refused_unless(&["1"], "locally typical sampling")),
    ("--tfs", refused_unless(&["1"], "tail-free sampling")),
    ("--top-nsigma --top-n-sigma", refused_unless(&["-1", "0"], "top-n-sigma sampling")),
    ("--adaptive-target", refused_unless(&["-1"], "adaptive-p sampling")),
    // Prompts and answers.
    ("--jinja --no-jinja --prefill-assistant --no-skip-chat-parsing --spm-infill", NO_VALUE),
    ("-st --single-turn -e --escape --no-escape --no-display-prompt --simple-io", NO_VALUE),
    ("--no-prefill-assistant", refused("a default for all chats: send continue_final_message")),
    ("--skip-chat-parsing", refused("a chat's reply as raw text: use /apply-template and /completion")),
    ("-sp --special", refused("control tokens in every answer: send skip_special_tokens")),
    (
        "--grammar --grammar-file -j --json-schema -jf --json-schema-file -r --reverse-prompt",
        refused_unless(&[], "a grammar or a stop string for all requests: send it with each"),
    ),
    // Input other than text.
    ("-mm --mmproj --image --image-max-tokens", VALUE),
    ("-mmu --mmproj-url", refused_unless(&[], "a projector from a URL: give its file with --mmproj")),
    ("--audio", refused_unless(&[], "audio")),
    ("--mmproj-auto --no-mmproj --no-mmproj-auto --mmproj-offload --no-mmproj-offload", NO_VALUE),
    ("-mmdev --mmproj-device --image-min-tokens --mtmd-batch-max-tokens --media-path", VALUE),
    ("--video-fps --video-timestamp-interval --video-ffmpeg-dir", VALUE),
    ("--embd-normalize", refused_unless(&["2"], "another default norm of embeddings: send embd_normalize")),
    (
        "-mv --model-vocoder -hfv -hfrv --hf-repo-v -hffv --hf-file-v --tts-use-guide-tokens",
        refused("speech"),
    ),
    // Speculation, which changes no text.
    ("-md --model-draft --spec-draft-model -hfd -hfrd --hf-repo-draft --spec-draft-hf", VALUE),
    (
        "--spec-type -lcs --lookup-cache-static -lcd --lookup-cache-dynamic --spec-synth-len --spec-synth-rates \
         --draft --draft-n --draft-max --draft-min --draft-n-min --draft-p-min --draft-p-split -cd --ctx-size-draft \
         --spec-draft-n-max --spec-draft-n-min --spec-draft-n-ubatch --spec-draft-p-min --spec-draft-p-split \
         --spec-draft-sampling -ctkd --cache-type-k-draft --spec-draft-type-k --spec-draft-cache-type-k \
         -ctvd --cache-type-v-draft --spec-draft-type-v --spec-draft-cache-type-v \
         -td --threads-draft --spec-draft-threads -tbd --threads-batch-draft --spec-draft-threads-batch \
         -Cd --cpu-mask-draft --spec-draft-cpu-mask -Cbd --cpu-mask-batch-draft --spec-draft-cpu-mask-batch \
         -Crd --cpu-range-draft --spec-draft-cpu-range --cpu-strict-draft --spec-draft-cpu-strict \
         --cpu-strict-batch-draft --spec-draft-cpu-strict-batch --prio-draft --spec-draft-prio \
         --prio-batch-draft --spec-draft-prio-batch --poll-draft --spec-draft-poll \
         --poll-batch-draft --spec-draft-poll-batch -otd --override-tensor-draft --spec-draft-override-tensor \
         -ncmoed --n-cpu-moe-draft --spec-draft-n-cpu-moe --spec-draft-ncmoe -devd --device-draft \
         --spec-draft-device -ngld --gpu-layers-draft --n-gpu-layers-draft --spec-draft-ngl \
         --spec-ngram-size-n --spec-ngram-size-m --spec-ngram-min-hits \
         --spec-ngram-mod-n-min --spec-ngram-mod-n-max --spec-ngram-mod-n-match \
         --spec-ngram-simple-size-n --spec-ngram-simple-size-m --spec-ngram-simple-min-hits \
         --spec-ngram-map-k-size-n --spec-ngram-map-k-size-m --spec-ngram-map-k-min-hits \
         --spec-ngram-map-k4v-size-n --spec-ngram-map-k4v-size-m --spec-ngram-map-k4v-min-hits",
        VALUE,
    ),
    (
        "--spec-default -cmoed --cpu-moe-draft --spec-draft-cpu-moe --spec-draft-backend-sampling \
         --no-spec-draft-backend-sampling",
        NO_VALUE,
    ),
    // HTTP. A flag that closes something is followed or refused, and never ignored.
    ("--sse-ping-interval --ui-config --webui-config --ui-config-file --webui-config-file", VALUE),
    ("--props --cors-credentials --no-cors-credentials", NO_VALUE),
    ("--no-ui-mcp-proxy --no-webui-mcp-proxy -no-ag --no-agent", NO_VALUE),
    ("--ui --webui", LlamaFlag::Undoes("--no-webui")),
    ("--metrics", LlamaFlag::Undoes("--no-metrics")),
    ("--slots", LlamaFlag::Undoes("--no-slots")),
    ("--ssl-key-file --ssl-cert-file", refused_unless(&[], "TLS: use a proxy")),
    ("--api-prefix", refused_unless(&[], "routes under a prefix: use a proxy")),
    ("--path", refused_unless(&[], "a folder of static files: use a proxy")),
    ("--reuse-port", refused("several servers on one port: use a proxy")),
    ("--cors-headers", refused_unless(&["*"], "a list of headers for CORS: use a proxy")),
    (
        "--cors-methods",
        refused_unless(&["GET,POST,DELETE,OPTIONS", "*"], "a list of methods for CORS: use a proxy"),
    ),
    ("--connect --connect-code", refused("a tunnel")),
    ("-ag --agent --ui-mcp-proxy --webui-mcp-proxy", refused("tools that run in the server")),
    (
        "--tools --tools-runtime --mcp-servers-config --mcp-servers-json",
        refused_unless(&[], "tools that run in the server"),
    ),
    // The log, and what other commands do.
    ("-co --color --log-colors", SWITCH),
    (
        "--perf --no-perf --progress --log-prefix --no-log-prefix --log-timestamps --no-log-timestamps",
        NO_VALUE,
    ),
    ("--no-log-jsonl", NO_VALUE),
    ("--log-jsonl", refused("a log in JSON")),
    ("--log-file", refused_unless(&[], "a log file: redirect stderr")),
    ("--log-prompts-dir", refused_unless(&[], "a log of prompts")),
    ("--list-devices", refused("a list in place of this command: run `gruffle devices`")),
    ("--completion-bash", refused("a script in place of this command: run `gruffle completions bash`")),
    ("-cl --cache-list", refused("a list of models in place of the command (see `gruffle list`)")),
];

pub fn find(name: &str) -> Option<LlamaFlag> {
    FLAGS.iter().find(|(spellings, _)| spellings.split(' ').any(|known| known == name)).map(|&(_, flag)| flag)
}

impl LlamaFlag {
    pub fn takes(self) -> Takes {
        match self {
            Self::Ignored(takes) => takes,
            Self::Unsupported { neutral: Some(_), .. } => Takes::Value,
            Self::Unsupported { neutral: None, .. } | Self::Undoes(_) => Takes::Nothing,
        }
    }

    /// Why the flag cannot be followed with this value, if it cannot. `name` is how the user gave it.
    pub fn refusal(self, name: &str, value: Option<&str>) -> Option<String> {
        let Self::Unsupported { feature, neutral } = self else { return None };
        if let Some((neutral, value)) = neutral.zip(value.map(|text| text.replace(' ', ""))) {
            let number = value.parse::<f64>().ok();
            let matches = |known: &&str| *known == value || number.is_some() && known.parse().ok() == number;
            if value.is_empty() || neutral.iter().any(matches) {
                return None;
            }
        }
        let (feature, advice) = feature.split_at(feature.find(':').unwrap_or(feature.len()));
        Some(format!("{name} asks for {feature}, which is not supported{advice}"))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn each_spelling_has_one_entry() {
        let mut seen = HashSet::new();
        for spelling in FLAGS.iter().flat_map(|(spellings, _)| spellings.split(' ')) {
            assert!(spelling.starts_with('-') && seen.insert(spelling), "{spelling}");
        }
    }
}
