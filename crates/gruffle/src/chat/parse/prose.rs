//! Follows an answer's Markdown, to tell a call from an example of one.

/// The shortest run of backticks or tildes that opens a block of code.
const FENCE_LENGTH: usize = 3;

/// Where in an answer some text stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// In code or in a block quote.
    Quoted,
    MidSentence,
    Apart,
}

#[derive(Clone, Default)]
pub struct Prose {
    /// The fence of the block of code that was open when the line began.
    fence: Option<String>,
    line: String,
}

impl Prose {
    pub fn push(&mut self, text: &str) {
        for piece in text.split_inclusive('\n') {
            self.line += piece;
            if piece.ends_with('\n') {
                self.end_line();
            }
        }
    }

    /// The place of the first character of `next` that is no white space.
    pub fn place_of(&self, next: &str) -> Place {
        let mut prose = self.clone();
        prose.push(&next[..next.len() - next.trim_start().len()]);
        let line = prose.line.as_str();
        let is_indented = line.starts_with("    ") || line.starts_with('\t');
        if prose.fence.is_some()
            || open_span(line).is_some()
            || is_indented
            || line.trim_start().starts_with('>')
        {
            Place::Quoted
        } else if line.trim_end().ends_with(|last: char| last.is_alphanumeric() || "_-,(\"'".contains(last)) {
            Place::MidSentence
        } else {
            Place::Apart
        }
    }

    /// Models also open a block at the end of a sentence, and close it at the end of its last line.
    fn end_line(&mut self) {
        let line = self.line.trim();
        let tildes = &line[..line.len() - line.trim_start_matches('~').len()];
        self.fence = match self.fence.take() {
            Some(fence) => Some(fence).filter(|fence| !line.ends_with(fence)),
            None => [Some(tildes), open_span(line)]
                .into_iter()
                .find_map(|run| run.filter(|run| run.len() >= FENCE_LENGTH))
                .map(String::from),
        };
        self.line.clear();
    }
}

/// The backticks that open a span of code which the line does not close.
fn open_span(line: &str) -> Option<&str> {
    let runs = line.split(|character| character != '`').filter(|run| !run.is_empty());
    runs.fold(None, |open, run| if open == Some(run) { None } else { open.or(Some(run)) })
}
