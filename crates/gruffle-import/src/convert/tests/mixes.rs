//! Which format each tensor gets.

use gruffle_gguf::Gguf;
use gruffle_gguf::TensorType::{self, *};

use super::folder::Folder;
use super::{assert_fails, widened};
use crate::convert::mix::ModelShape;
use crate::convert::{Mix, Options};

const LLAMA3_8B: ModelShape = ModelShape { layers: 32, tied: false };

fn kinds(file: &Gguf) -> [TensorType; 4] {
    let roles = ["ffn_down", "ffn_up", "attn_output", "ffn_norm"];
    roles.map(|role| file.tensor(&format!("blk.0.{role}.weight")).unwrap().kind)
}

#[test]
fn a_mix_parses_from_its_name_in_any_case() {
    for &mix in Mix::ALL {
        assert_eq!(mix.to_string().to_lowercase().parse::<Mix>().unwrap(), mix);
    }
    assert_eq!("q4_K".parse::<Mix>().unwrap(), Mix::Q4_K_M);
    assert_fails("IQ4_XS".parse::<Mix>(), "cannot write the type IQ4_XS; it writes Q2_K, ");
}

#[test]
fn q4_k_m_spends_its_extra_bits_where_published_files_do() {
    let kind = |name: &str, model| Mix::Q4_K_M.preferred(&format!("{name}.weight"), &[4096, 4096], model);
    let raised =
        |role| Vec::from_iter((0..32).filter(|n| kind(&format!("blk.{n}.{role}"), LLAMA3_8B) == Q6_K));
    for role in ["attn_v", "ffn_down"] {
        assert_eq!(raised(role), [0, 1, 2, 3, 6, 9, 12, 15, 18, 21, 24, 27, 28, 29, 30, 31]);
    }
    assert!(raised("attn_q").is_empty());
    assert_eq!(["output", "token_embd"].map(|name| kind(name, LLAMA3_8B)), [Q6_K, Q4_K]);
    assert_eq!(kind("token_embd", ModelShape { tied: true, ..LLAMA3_8B }), Q6_K);
}

#[test]
fn rows_that_do_not_divide_take_smaller_blocks_or_halves() {
    let folder = Folder::new();
    assert_eq!(kinds(&folder.convert(Mix::Q4_K_M).unwrap()), [Q6_K, Q5_0, F16, F32]);
    assert_eq!(kinds(&folder.convert(Options::new(Mix::Q4_K_M).pure(true)).unwrap()), [Q4_K, Q5_0, F16, F32]);
    assert_eq!(kinds(&folder.convert(Mix::Q2_K).unwrap()), [Q3_K, Q4_0, F16, F32]);
    assert_eq!(kinds(&folder.convert(Mix::Q6_K).unwrap()), [Q6_K, Q8_0, F16, F32]);
}

#[test]
fn every_mix_keeps_the_weights_and_records_its_name() {
    let folder = Folder::new();
    let exact = Vec::from_iter(folder.import().unwrap().tensors().iter().map(widened));
    for &mix in Mix::ALL {
        let file = folder.convert(mix).unwrap();
        assert_eq!(file.metadata().require::<u32>("general.file_type").unwrap(), mix.file_type());
        assert_eq!(file.tensors().len(), exact.len());
        for (tensor, exact) in file.tensors().iter().zip(&exact) {
            let is_near = |(stored, exact): (f32, &f32)| (stored / exact - 1.0).abs() < 0.01;
            assert!(widened(tensor).into_iter().zip(exact).all(is_near), "{tensor:?} in {mix}");
        }
    }
}
