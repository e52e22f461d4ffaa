//! What a template can do by itself.

use gruffle::{ChatTemplate, Tokenizer};
use serde_json::json;

use super::syntax::Syntax;
use super::{Call, Chat, Message, Role, Tool, prompt};

#[derive(Clone, Copy)]
pub struct Style {
    /// None if it shows no [`Syntax`] of its own.
    pub native: Option<Syntax>,
    pub has_system: bool,
    pub listing: Listing,
    /// Whether it fails without a list of tools.
    pub needs_tools: bool,
    pub writes_calls: bool,
    /// In one message.
    pub writes_several_calls: bool,
}

/// Where the template takes the tools from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Listing {
    Variable,
    /// A string in the system message's field `tools`, as for Phi-4-mini.
    SystemField,
    Nowhere,
}

impl Style {
    /// Renders made-up chats and looks at what comes out, which is surer than reading the template's source.
    pub fn of(template: &ChatTemplate, tokenizer: &Tokenizer) -> Self {
        // Mistral's templates are the ones that insist on the form of a call's id.
        let able = Self {
            native: Some(Syntax::Mistral),
            has_system: true,
            listing: Listing::Variable,
            needs_tools: false,
            writes_calls: true,
            writes_several_calls: true,
        };
        let render_as = |style: Self, messages: Vec<Message>, tools: Vec<Tool>| {
            let variables =
                prompt::variables(&Chat { messages, tools, ..Chat::default() }, style, &str::to_owned);
            template.render_variables(tokenizer, &variables).unwrap_or_default()
        };
        let render = |messages, tools| render_as(able, messages, tools);
        let user = || Message::new(Role::User, "Hello.");
        let calling = |names: &[&str]| {
            let call = |&name: &&str| Call {
                id: name.into(),
                name: name.into(),
                arguments: json!({ "key": "value" }),
            };
            let turn =
                Message { calls: names.iter().map(call).collect(), ..Message::new(Role::Assistant, "") };
            let results = names.iter().map(|&name| Message::result(name.into(), "Done.".into()));
            render([user(), turn].into_iter().chain(results).collect(), vec![probe()])
        };
        let text = calling(&["probe"]);
        let written = Syntax::of_call(&text);
        let native = written.or_else(|| Syntax::of_model(&text));
        let in_field = render_as(Self { listing: Listing::SystemField, ..able }, vec![user()], vec![probe()]);
        let (native, listing) = match native {
            Some(_) if text.contains("Probes.") => (native, Listing::Variable),
            None if in_field.contains("<|tool|>[") => (Some(Syntax::Phi), Listing::SystemField),
            _ => (native, Listing::Nowhere),
        };
        Self {
            native,
            has_system: render(vec![Message::new(Role::System, "Be brief."), user()], vec![])
                .contains("Be brief."),
            listing,
            needs_tools: render(vec![user()], vec![]).is_empty(),
            writes_calls: written.is_some(),
            writes_several_calls: calling(&["probe", "second_probe"]).contains("second_probe"),
        }
    }

    pub fn syntax(self) -> Syntax {
        self.native.unwrap_or(Syntax::Hermes)
    }
}

fn probe() -> Tool {
    let parameters =
        json!({ "type": "object", "properties": { "key": { "type": "string", "description": "A key." } } });
    Tool {
        name: "probe".into(),
        description: Some("Probes.".into()),
        parameters: parameters.as_object().cloned(),
        strict: None,
    }
}
