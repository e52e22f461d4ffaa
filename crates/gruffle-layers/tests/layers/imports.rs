//! Finding the paths that one source file names, outside its test code.

use proc_macro2::{TokenStream, TokenTree};
use syn::visit::{self, Visit};
use syn::{Attribute, ImplItemFn, Item, ItemMacro, ItemMod, ItemUse, Macro, Meta, UseTree, Visibility};

/// A path from the root of a crate.
pub type ModulePath = Vec<String>;

/// What a file declares and names.
#[derive(Default)]
pub struct Imports {
    /// The modules that the file declares, and that have files of their own.
    pub children: Vec<ModulePath>,
    /// The file's `#[macro_export]` macros, which others name through the crate's root.
    pub exported_macros: Vec<String>,
    /// Every path of a `use`, a type, an expression or a macro's arguments. A path into another crate appears as
    /// one below the file's own module.
    pub paths: Vec<ModulePath>,
    /// The module that is being visited, which may be an inline one.
    module: ModulePath,
}

impl Imports {
    pub fn of(file: &syn::File, module: &[String]) -> Self {
        let mut imports = Self { module: module.to_vec(), ..Self::default() };
        imports.visit_file(file);
        imports
    }

    fn add(&mut self, segments: &[String]) {
        let mut path = self.module.clone();
        for segment in segments {
            match segment.as_str() {
                "crate" => path.clear(),
                "super" => _ = path.pop(),
                "self" => {}
                _ => path.push(segment.clone()),
            }
        }
        self.paths.push(path);
    }

    fn add_tree(&mut self, prefix: &[String], tree: &UseTree) {
        let with = |ident: &syn::Ident| [prefix, &[ident.to_string()]].concat();
        match tree {
            UseTree::Path(path) => self.add_tree(&with(&path.ident), &path.tree),
            UseTree::Name(name) => self.add(&with(&name.ident)),
            UseTree::Rename(rename) => self.add(&with(&rename.ident)),
            UseTree::Glob(_) => self.add(prefix),
            UseTree::Group(group) => group.items.iter().for_each(|tree| self.add_tree(prefix, tree)),
        }
    }

    /// A macro's arguments are not parsed, so this looks for runs of `name::name` among their tokens. It skips
    /// `$crate`, which is resolved where the macro is used.
    fn add_tokens(&mut self, tokens: TokenStream) {
        let mut segments = Vec::new();
        let mut before = String::new();
        for token in tokens.into_iter().map(Some).chain([None]) {
            let continues = match &token {
                Some(TokenTree::Punct(punct)) => punct.as_char() == ':' || punct.as_char() == '$',
                Some(TokenTree::Ident(_)) => before == "::",
                _ => false,
            };
            if !continues {
                if segments.len() > 1 {
                    self.add(&segments);
                }
                segments.clear();
            }
            match token {
                Some(TokenTree::Punct(punct)) if continues => {
                    before.push(punct.as_char());
                    continue;
                }
                Some(TokenTree::Ident(ident)) if before.ends_with('$') => segments.push(format!("${ident}")),
                Some(TokenTree::Ident(ident)) => segments.push(ident.to_string()),
                Some(TokenTree::Group(group)) => self.add_tokens(group.stream()),
                _ => {}
            }
            before.clear();
        }
    }
}

impl Visit<'_> for Imports {
    fn visit_item(&mut self, item: &Item) {
        let attributes: &[Attribute] = match item {
            Item::Fn(item) => &item.attrs,
            Item::Impl(item) => &item.attrs,
            Item::Mod(item) => &item.attrs,
            Item::Use(item) => &item.attrs,
            _ => &[],
        };
        if !is_test_code(attributes) {
            visit::visit_item(self, item);
        }
    }

    fn visit_impl_item_fn(&mut self, item: &ImplItemFn) {
        if !is_test_code(&item.attrs) {
            visit::visit_impl_item_fn(self, item);
        }
    }

    fn visit_item_mod(&mut self, item: &ItemMod) {
        self.module.push(item.ident.to_string());
        match item.content {
            Some(_) => visit::visit_item_mod(self, item),
            None => self.children.push(self.module.clone()),
        }
        self.module.pop();
    }

    fn visit_item_use(&mut self, item: &ItemUse) {
        self.add_tree(&[], &item.tree);
    }

    fn visit_item_macro(&mut self, item: &ItemMacro) {
        if item.attrs.iter().any(|attribute| attribute.path().is_ident("macro_export")) {
            self.exported_macros.extend(item.ident.as_ref().map(ToString::to_string));
        }
        visit::visit_item_macro(self, item);
    }

    fn visit_macro(&mut self, call: &Macro) {
        self.add_tokens(call.tokens.clone());
        visit::visit_macro(self, call);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        // A single name is a variable or something that a `use` has brought in.
        if path.segments.len() > 1 {
            self.add(&Vec::from_iter(path.segments.iter().map(|segment| segment.ident.to_string())));
        }
        visit::visit_path(self, path);
    }

    fn visit_visibility(&mut self, _: &Visibility) {}
}

fn is_test_code(attributes: &[Attribute]) -> bool {
    attributes.iter().any(|attribute| match &attribute.meta {
        Meta::List(list) if list.path.is_ident("cfg") => {
            let condition = list.tokens.to_string().replace(' ', "");
            condition == "test" || condition.starts_with("all(test,")
        }
        _ => false,
    })
}
