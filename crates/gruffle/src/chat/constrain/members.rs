//! An object's members in any order, through llguidance's parametric rules.
//!
//! A grammar with a fixed order silently loses an optional argument that the model would write late. Here a rule's
//! parameter has a bit for each member that has been written, so that none repeats and no required one is missing.

use super::lark::Lark;

/// The bits in a rule's parameter.
const MAX_BITS: usize = 64;

pub struct Member {
    /// The expression of its key and its value.
    pub expression: String,
    pub is_required: bool,
    /// Whether its value may go on where a comma or the close could stand: see [`Punctuation::more_text`].
    pub is_open_text: bool,
}

/// The expressions around and between an object's members.
pub struct Punctuation {
    pub open: String,
    /// What stands before the first member, beside `open`.
    pub first: String,
    pub comma: String,
    pub close: String,
    /// More of an open text: that which starts unlike the comma and the close, that which starts like the comma,
    /// and that which starts like the close.
    pub more_text: Option<[String; 3]>,
}

/// An object with these members, and with any number that match `additional`.
pub fn any_order(
    lark: &mut Lark,
    mut members: Vec<Member>,
    additional: Option<Member>,
    punctuation: &Punctuation,
) -> String {
    let Punctuation { open, first, comma, close, more_text } = punctuation;
    if members.is_empty() && additional.is_none() {
        return format!("({open} {close})");
    }
    members.sort_by_key(|member| !member.is_required);
    let required = members.iter().filter(|member| member.is_required).count();
    // Required members beyond the bits come first, in their order. Optional ones beyond the bits may repeat.
    let fixed = Vec::from_iter(members.drain(..required.saturating_sub(MAX_BITS)));
    let may_close = match required.min(MAX_BITS) {
        0 => String::new(),
        bits => format!("%if is_ones([0:{bits}])"),
    };
    let may_go_on = match members.len() {
        bits @ 1..=MAX_BITS if additional.is_none() => format!("%if not(is_ones([0:{bits}]))"),
        _ => String::new(),
    };

    let [next, after] = [lark.reserve(), lark.reserve()];
    lark.define(&format!("{after}::_"), &format!("{comma} {next}::_ {may_go_on} | {close} {may_close}"));
    let mut after_text = after.clone();
    if let Some([unlike, like_comma, like_close]) = more_text {
        // A near miss is allowed only where the real thing is, or a model that wants that would be led into text.
        after_text = lark.reserve();
        let again = format!("{after_text}::_");
        let body = format!(
            "{after}::_ | {unlike} {again} | {like_comma} {again} {may_go_on} | {like_close} {again} {may_close}"
        );
        lark.define(&again, &body);
    }
    let named = members.len().min(MAX_BITS);
    let choices = members.iter().chain(&additional).enumerate().map(|(bit, member)| {
        let then = if member.is_open_text { &after_text } else { &after };
        match bit < named {
            true => format!("{} {then}::set_bit({bit}) %if bit_clear({bit})", member.expression),
            false => format!("{} {then}::_", member.expression),
        }
    });
    lark.define(&format!("{next}::_"), &Vec::from_iter(choices).join(" | "));

    let fixed: String = fixed.iter().map(|member| format!("{} {comma} ", member.expression)).collect();
    let empty = if required == 0 { format!("| {open} {close}") } else { String::new() };
    lark.rule(&format!("{open} {first} {fixed}{next}::0x0 {empty}"))
}
