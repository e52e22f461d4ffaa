//! No two source files of a crate import each other in a circle, and the larger crates keep their layers.

mod graph;
mod imports;

use std::fs;
use std::path::Path;

use graph::Graph;

const CRATES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

/// A crate's top-level modules as the architecture's table lists them, with a layer in each row and the lowest first.
fn layers_of(name: &str) -> Vec<Vec<&'static str>> {
    const ARCHITECTURE: &str = include_str!("../../../../ARCHITECTURE.md");
    let (_, text) = ARCHITECTURE.split_once(&format!("In `{name}/src`")).unwrap();
    let is_row = |line: &&str| line.starts_with("| `");
    let rows = text.lines().skip_while(|line| !is_row(line)).take_while(is_row);
    rows.map(|row| row.split('|').nth(1).unwrap().split('`').skip(1).step_by(2).collect()).collect()
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    let mut circles = Vec::new();
    for entry in fs::read_dir(CRATES).unwrap().map(Result::unwrap) {
        for root in ["src/lib.rs", "src/main.rs"].map(|root| entry.path().join(root)) {
            if root.exists() {
                let name = entry.file_name().display().to_string();
                circles.extend(Graph::read(&root).circles().iter().map(|circle| format!("{name}: {circle}")));
            }
        }
    }
    assert!(circles.is_empty(), "these files import each other:\n{}", circles.join("\n"));
}

#[test]
fn folders_import_only_from_lower_layers() {
    let mut faults = Vec::new();
    for name in ["gruffle", "gruffle-gpu"] {
        let layers = layers_of(name);
        let layers = Vec::from_iter(layers.iter().map(Vec::as_slice));
        let graph = Graph::read(&Path::new(CRATES).join(name).join("src/lib.rs"));
        faults.extend(graph.breaches(&layers).iter().map(|breach| format!("{name}: {breach}")));
    }
    assert!(faults.is_empty(), "these break the table of layers:\n{}", faults.join("\n"));
}

/// A crate of two modules, in which `high.rs` imports from `low/part.rs`, and that file has this source.
fn sample(part: &str) -> Graph {
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir(folder.path().join("low")).unwrap();
    for (file, source) in [
        ("lib.rs", "mod high; mod low; pub use high::High;"),
        ("high.rs", "use crate::low::Part; #[macro_export] macro_rules! shout { () => {} }"),
        ("low/mod.rs", "mod part; pub use part::Part; #[cfg(test)] mod tests;"),
        ("low/part.rs", part),
    ] {
        fs::write(folder.path().join(file), source).unwrap();
    }
    Graph::read(&folder.path().join("lib.rs"))
}

#[test]
fn a_circle_is_found_however_its_import_is_spelled() {
    for source in [
        "use crate::high::High;",
        "use crate::{high::{self as other}};",
        "use super::super::high::*;",
        "use crate::shout;",
        "fn f() { crate::high::f() }",
        "fn f() { assert!(crate::high::f()) }",
        "mod inner { type T = super::super::super::high::High; }",
    ] {
        let graph = sample(source);
        assert_eq!(graph.circles(), ["high.rs -> low/mod.rs -> low/part.rs -> high.rs"], "{source}");
        assert_eq!(graph.breaches(&[&["low"], &["high"]]), ["low/part.rs imports from high.rs"], "{source}");
    }
    assert_eq!(sample("use super::Other;").circles(), ["low/mod.rs -> low/part.rs -> low/mod.rs"]);
    assert_eq!(
        sample("use crate::High;").breaches(&[&["low"], &["high"]]),
        ["low/part.rs imports from lib.rs"]
    );
    assert_eq!(sample("").breaches(&[&["low", "high"]]), ["high.rs imports from low/mod.rs"]);
    assert_eq!(sample("").breaches(&[&["low"]]), ["high.rs is in no layer"]);
}

#[test]
fn tests_links_and_visibility_are_no_imports() {
    let graph = sample(
        "/// [`crate::high`]
        pub(super) struct Part;
        #[cfg(all(test, unix))] mod tests { use crate::high::High; }
        impl Part { #[cfg(test)] fn f() { crate::high::f() } }",
    );
    assert!(graph.circles().is_empty() && graph.breaches(&[&["low"], &["high"]]).is_empty());
}
