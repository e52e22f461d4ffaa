//! Ends a reply's answer at the first stop string, however the text is cut into pieces.

use std::mem;

use crate::chat::{Part, Piece};

pub struct StopFilter {
    stops: Vec<String>,
    /// Text that may turn out to start a stop string.
    held: String,
}

impl StopFilter {
    /// No stop string may be empty.
    pub fn new(stops: Vec<String>) -> Self {
        Self { stops, held: String::new() }
    }

    /// Returns the pieces that are now certain, and the index of a stop string if one follows them. Only the answer
    /// is searched, so that a stop string can neither end the reasoning nor cut a call. `ended` says that no more
    /// pieces follow.
    pub fn filter(&mut self, pieces: Vec<Piece>, ended: bool) -> (Vec<Piece>, Option<usize>) {
        let answer = |text: String| (!text.is_empty()).then_some(Piece::Part(Part::Text(text)));
        let mut passed = Vec::new();
        for piece in pieces {
            let Piece::Part(Part::Text(text)) = piece else {
                passed.extend(answer(self.finish()));
                passed.push(piece);
                continue;
            };
            let (certain, stop) = self.push(&text);
            passed.extend(answer(certain));
            if stop.is_some() {
                return (passed, stop);
            }
        }
        if ended {
            passed.extend(answer(self.finish()));
        }
        (passed, None)
    }

    /// Returns the text that is now certain, and the index of a stop string if one follows it.
    fn push(&mut self, text: &str) -> (String, Option<usize>) {
        self.held.push_str(text);
        let find =
            |(index, stop): (usize, &String)| self.held.find(stop).map(|at| (at + stop.len(), at, index));
        if let Some((_, start, index)) = self.stops.iter().enumerate().filter_map(find).min() {
            self.held.truncate(start);
            return (self.finish(), Some(index));
        }
        let may_stop = |&start: &usize| self.stops.iter().any(|stop| stop.starts_with(&self.held[start..]));
        let doubtful = self.held.char_indices().map(|(start, _)| start).find(may_stop);
        (self.held.drain(..doubtful.unwrap_or(self.held.len())).collect(), None)
    }

    /// Gives up the text that was held back.
    fn finish(&mut self) -> String {
        mem::take(&mut self.held)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Cuts the text after each character whose bit is set.
    fn filter(text: &str, stops: &[&str], cuts: u32) -> (String, Option<usize>) {
        let mut filter = StopFilter::new(stops.iter().map(|&stop| stop.into()).collect());
        let (mut piece, mut passed) = (String::new(), String::new());
        for (index, character) in text.chars().enumerate() {
            piece.push(character);
            if cuts >> index & 1 == 1 || index + 1 == text.chars().count() {
                let (text, stopped) = filter.push(&mem::take(&mut piece));
                passed += &text;
                if stopped.is_some() {
                    return (passed, stopped);
                }
            }
        }
        (passed + &filter.finish(), None)
    }

    #[test]
    fn every_split_gives_the_same_text() {
        for cuts in 0..1 << 7 {
            assert_eq!(filter("xééébyz", &["ééb"], cuts), ("xé".into(), Some(0)));
            assert_eq!(filter("abcdefg", &["bcde", "cd"], cuts), ("ab".into(), Some(1)));
            assert_eq!(filter("ab<en<e", &["<end>"], cuts), ("ab<en<e".into(), None));
        }
    }

    #[test]
    fn text_that_cannot_start_a_stop_is_not_held() {
        assert_eq!(StopFilter::new(vec!["<end>".into()]).push("a <b <e"), ("a <b ".into(), None));
    }
}
