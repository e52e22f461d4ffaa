//! Which of a crate's files import from which.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fs;
use std::path::Path;

use crate::imports::{Imports, ModulePath};

/// For each file, the files that it imports from. A re-export is an import, but a `mod` line alone is none.
pub struct Graph(BTreeMap<String, BTreeSet<String>>);

impl Graph {
    /// Reads the crate whose root is this file.
    pub fn read(root: &Path) -> Self {
        let folder = root.parent().unwrap();
        let mut modules = BTreeMap::new();
        let mut unread = vec![(ModulePath::new(), root.file_name().unwrap().display().to_string())];
        while let Some((module, file)) = unread.pop() {
            let path = folder.join(&file);
            let source =
                fs::read_to_string(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display()));
            let imports = Imports::of(&syn::parse_file(&source).unwrap(), &module);
            for child in &imports.children {
                let stem = child.join("/");
                let is_flat = folder.join(format!("{stem}.rs")).exists();
                unread.push((child.clone(), stem + if is_flat { ".rs" } else { "/mod.rs" }));
            }
            modules.insert(module, (file, imports));
        }

        let mut owners = BTreeMap::new();
        for (module, (file, imports)) in &modules {
            owners.insert(module.clone(), file);
            owners.extend(imports.exported_macros.iter().map(|name| (vec![name.clone()], file)));
        }
        // The longest start of a path that is a module names its file.
        let owner =
            |path: &ModulePath| (0..=path.len()).rev().find_map(|end| owners.get(&path[..end]).copied());
        let edges = modules.values().map(|(file, imports)| {
            (
                file.clone(),
                imports.paths.iter().filter_map(owner).filter(|&other| other != file).cloned().collect(),
            )
        });
        Self(edges.collect())
    }

    /// Describes enough circles to name every file that lies on one.
    pub fn circles(&self) -> Vec<String> {
        let mut named = BTreeSet::new();
        let mut circles = Vec::new();
        for file in self.0.keys() {
            if !named.contains(file.as_str())
                && let Some(circle) = self.shortest_circle(file)
            {
                circles.push(circle.join(" -> "));
                named.extend(circle);
            }
        }
        circles
    }

    /// A breadth-first search from a file back to itself.
    fn shortest_circle<'a>(&'a self, start: &'a str) -> Option<Vec<&'a str>> {
        let mut seen = BTreeSet::new();
        let mut trails = VecDeque::from([vec![start]]);
        while let Some(trail) = trails.pop_front() {
            for next in &self.0[trail[trail.len() - 1]] {
                let longer = [&trail[..], &[next]].concat();
                if next == start {
                    return Some(longer);
                }
                if seen.insert(next) {
                    trails.push_back(longer);
                }
            }
        }
        None
    }

    /// Describes each import that does not go to a lower layer, and each file that no layer lists. The crate's
    /// root lies above all layers.
    pub fn breaches(&self, layers: &[&[&str]]) -> Vec<String> {
        let layer = |file: &str| match top_module(file) {
            "lib" => Some(layers.len()),
            module => layers.iter().position(|layer| layer.contains(&module)),
        };
        let mut breaches = Vec::new();
        for (file, imported) in &self.0 {
            if layer(file).is_none() {
                breaches.push(format!("{file} is in no layer"));
                continue;
            }
            let others = imported.iter().filter(|other| top_module(other) != top_module(file));
            let not_lower = others.filter(|other| layer(other) >= layer(file));
            breaches.extend(not_lower.map(|other| format!("{file} imports from {other}")));
        }
        breaches
    }
}

fn top_module(file: &str) -> &str {
    file.split(['/', '.']).next().unwrap()
}
