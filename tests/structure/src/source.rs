//! Parses a crate's `src` into modules, with the names that each defines and the paths that it uses.
//!
//! Modules are found from the files, since a macro may declare them. Macros are not expanded: their
//! definitions and arguments are searched for paths and `impl` blocks. Test-only code is left out.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use proc_macro2::{Delimiter, Group, TokenStream, TokenTree};
use syn::punctuated::Punctuated;
use syn::visit::{self, Visit};
use syn::{Attribute, Ident, Item, Meta, Token, UseTree};

/// A module's path from the crate's root, which is itself the empty path.
pub type ModulePath = Vec<String>;

pub struct Crate {
    pub modules: BTreeMap<ModulePath, Module>,
    /// The module that defines each `#[macro_export]` macro, whose path is `crate::NAME`.
    pub exported_macros: BTreeMap<String, ModulePath>,
}

#[derive(Default)]
pub struct Module {
    /// Relative to the tree. An inline module has its parent's file.
    pub file: String,
    pub definitions: BTreeSet<String>,
    pub type_aliases: BTreeMap<String, syn::Type>,
    pub mentions: Vec<Mention>,
    pub impls: Vec<syn::ItemImpl>,
    /// The lines that say `doc(hidden)`.
    pub hidden_lines: Vec<usize>,
}

/// A path as the source spells it.
pub struct Mention {
    pub path: Vec<String>,
    pub line: usize,
    pub form: Form,
}

#[derive(PartialEq)]
pub enum Form {
    /// `use path as name`, with or without `pub`.
    Import { name: String, is_public: bool },
    /// `use path::*`.
    Glob,
    /// `path!(...)`.
    MacroCall,
    /// A path in an expression, a type, a pattern or a macro's tokens.
    Inline,
}

impl Crate {
    pub fn read(tree: &Path, folder: &str) -> Result<Self, String> {
        let mut reader = Reader::default();
        let src = format!("{folder}/src");
        let has_library = tree.join(&src).join("lib.rs").exists();
        let root = if has_library { "lib.rs" } else { "main.rs" };
        reader.read_file(tree, format!("{src}/{root}"), Vec::new())?;
        reader.read_folder(tree, &src, &[])?;
        Ok(Self {
            modules: reader.modules,
            exported_macros: reader.exported_macros,
        })
    }
}

#[derive(Default)]
struct Reader {
    modules: BTreeMap<ModulePath, Module>,
    exported_macros: BTreeMap<String, ModulePath>,
    test_modules: BTreeSet<ModulePath>,
    current: ModulePath,
}

impl Reader {
    /// Reads each module before its children, so that its `#[cfg(test)] mod` lines are known by then.
    fn read_folder(&mut self, tree: &Path, folder: &str, parent: &[String]) -> Result<(), String> {
        let entries =
            fs::read_dir(tree.join(folder)).map_err(|error| format!("{folder}: {error}"))?;
        let stem = |path: &Path| Some(path.file_stem()?.to_str()?.to_owned());
        let names: BTreeSet<_> = entries
            .flatten()
            .filter_map(|entry| stem(&entry.path()))
            .collect();
        for name in names {
            let module = [parent, std::slice::from_ref(&name)].concat();
            let is_root = parent.is_empty() && (name == "lib" || name == "main");
            if is_root || name == "mod" || self.test_modules.contains(&module) {
                continue;
            }
            let base = format!("{folder}/{name}");
            for file in [format!("{base}.rs"), format!("{base}/mod.rs")] {
                if tree.join(&file).exists() {
                    self.read_file(tree, file, module.clone())?;
                }
            }
            if tree.join(&base).is_dir() && !self.test_modules.contains(&module) {
                self.read_folder(tree, &base, &module)?;
            }
        }
        Ok(())
    }

    fn read_file(&mut self, tree: &Path, file: String, module: ModulePath) -> Result<(), String> {
        let text =
            fs::read_to_string(tree.join(&file)).map_err(|error| format!("{file}: {error}"))?;
        let syntax = syn::parse_file(&text)
            .map_err(|error| format!("{file}:{}: {error}", error.span().start().line))?;
        if is_test_only(&syntax.attrs) {
            self.test_modules.insert(module);
            return Ok(());
        }
        self.current = module;
        self.module().file = file;
        self.visit_file(&syntax);
        Ok(())
    }

    fn module(&mut self) -> &mut Module {
        self.modules.entry(self.current.clone()).or_default()
    }

    fn mention(&mut self, path: Vec<String>, line: usize, form: Form) {
        self.module().mentions.push(Mention { path, line, form });
    }

    fn read_use(&mut self, tree: &UseTree, mut path: Vec<String>, is_public: bool) {
        let (last, rename) = match tree {
            UseTree::Path(step) => {
                path.push(step.ident.to_string());
                return self.read_use(&step.tree, path, is_public);
            }
            UseTree::Group(group) => {
                for branch in &group.items {
                    self.read_use(branch, path.clone(), is_public);
                }
                return;
            }
            UseTree::Glob(glob) => {
                return self.mention(path, glob.star_token.span.start().line, Form::Glob);
            }
            UseTree::Name(leaf) => (&leaf.ident, None),
            UseTree::Rename(leaf) => (&leaf.ident, Some(leaf.rename.to_string())),
        };
        if last != "self" {
            path.push(last.to_string());
        }
        let name = rename.or(path.last().cloned()).unwrap_or_default();
        self.mention(path, line_of(last), Form::Import { name, is_public });
    }

    /// Searches tokens that have no known grammar: those of macros and attributes.
    fn read_tokens(&mut self, stream: TokenStream, prefix: &[String]) {
        let tokens: Vec<_> = stream.into_iter().collect();
        let mut rest = &tokens[..];
        while let [first, after @ ..] = rest {
            rest = match (first, after) {
                (TokenTree::Group(group), _) => {
                    self.read_tokens(group.stream(), &[]);
                    after
                }
                // A macro's variable, as in `$name::item`, is no module.
                (_, [TokenTree::Ident(name), after @ ..]) if is(first, '$') && name != "crate" => {
                    after
                }
                (TokenTree::Ident(word), [TokenTree::Group(group), ..]) if word == "doc" => {
                    self.note_if_hidden(word, group.stream());
                    after
                }
                (TokenTree::Ident(word), _) if word == "impl" => {
                    self.module().impls.extend(parse_impl_header(rest));
                    after
                }
                (TokenTree::Ident(word), _) => self.read_token_path(word, after, prefix),
                _ => after,
            };
        }
    }

    /// Reads the path or `use` tree that starts with `first`, and returns the tokens after it.
    fn read_token_path<'a>(
        &mut self,
        first: &Ident,
        mut rest: &'a [TokenTree],
        prefix: &[String],
    ) -> &'a [TokenTree] {
        let mut path = [prefix, &[first.to_string()]].concat();
        let mut form = Form::Inline;
        while let [a, b, next, after @ ..] = rest
            && is(a, ':')
            && is(b, ':')
        {
            match next {
                TokenTree::Ident(name) => path.push(name.to_string()),
                TokenTree::Group(branches) => {
                    self.read_tokens(branches.stream(), &path);
                    return after;
                }
                // As in `module::$name` and `module::*`, which may be any of the module's items.
                _ if is(next, '$') || is(next, '*') => {
                    path.push("*".into());
                    break;
                }
                _ => break,
            }
            rest = after;
        }
        if matches!(rest, [bang, TokenTree::Group(_), ..] if is(bang, '!')) {
            form = Form::MacroCall;
        }
        if path.len() > 1 || form == Form::MacroCall {
            self.mention(path, line_of(first), form);
        }
        rest
    }

    fn note_if_hidden(&mut self, doc: &Ident, arguments: TokenStream) {
        if arguments
            .into_iter()
            .any(|token| token.to_string() == "hidden")
        {
            self.module().hidden_lines.push(line_of(doc));
        }
    }
}

impl Visit<'_> for Reader {
    fn visit_item(&mut self, item: &Item) {
        let (attributes, name) = attributes_and_name(item);
        if is_test_only(attributes) {
            if let Item::Mod(module) = item {
                let path = [&self.current[..], &[module.ident.to_string()]].concat();
                self.test_modules.insert(path);
            }
            return;
        }
        self.module().definitions.extend(name.map(Ident::to_string));
        match item {
            Item::Use(import) => {
                let is_public = !matches!(import.vis, syn::Visibility::Inherited);
                self.read_use(&import.tree, Vec::new(), is_public);
            }
            Item::Impl(block) => self.module().impls.push(syn::ItemImpl {
                items: Vec::new(),
                ..block.clone()
            }),
            Item::Type(alias) => {
                let aliases = &mut self.module().type_aliases;
                aliases.insert(alias.ident.to_string(), (*alias.ty).clone());
            }
            _ => {}
        }
        visit::visit_item(self, item);
    }

    fn visit_item_mod(&mut self, module: &syn::ItemMod) {
        if module.content.is_none() {
            return visit::visit_item_mod(self, module);
        }
        let file = self.module().file.clone();
        self.current.push(module.ident.to_string());
        self.module().file = file;
        visit::visit_item_mod(self, module);
        self.current.pop();
    }

    fn visit_item_macro(&mut self, item: &syn::ItemMacro) {
        let is_exported = item
            .attrs
            .iter()
            .any(|attribute| attribute.path().is_ident("macro_export"));
        if let Some(name) = item.ident.as_ref().filter(|_| is_exported) {
            self.exported_macros
                .insert(name.to_string(), self.current.clone());
        }
        visit::visit_item_macro(self, item);
    }

    fn visit_impl_item_fn(&mut self, method: &syn::ImplItemFn) {
        if !is_test_only(&method.attrs) {
            visit::visit_impl_item_fn(self, method);
        }
    }

    fn visit_field(&mut self, field: &syn::Field) {
        if !is_test_only(&field.attrs) {
            visit::visit_field(self, field);
        }
    }

    /// `pub(in path)` imports nothing.
    fn visit_visibility(&mut self, _: &syn::Visibility) {}

    fn visit_path(&mut self, path: &syn::Path) {
        if path.segments.len() > 1 && path.leading_colon.is_none() {
            self.mention(
                segments(path),
                line_of(&path.segments[0].ident),
                Form::Inline,
            );
        }
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        let line = line_of(&call.path.segments[0].ident);
        self.mention(segments(&call.path), line, Form::MacroCall);
        self.read_tokens(call.tokens.clone(), &[]);
    }

    fn visit_meta_list(&mut self, list: &syn::MetaList) {
        match list.path.get_ident() {
            Some(word) if word == "doc" => self.note_if_hidden(word, list.tokens.clone()),
            _ => self.read_tokens(list.tokens.clone(), &[]),
        }
    }
}

pub fn segments(path: &syn::Path) -> Vec<String> {
    path.segments
        .iter()
        .map(|segment| segment.ident.to_string())
        .collect()
}

fn line_of(word: &Ident) -> usize {
    word.span().start().line
}

fn is(token: &TokenTree, mark: char) -> bool {
    matches!(token, TokenTree::Punct(punct) if punct.as_char() == mark)
}

/// Parses `impl ... {` with an empty body. Fails where the header has a macro's variable in it.
fn parse_impl_header(tokens: &[TokenTree]) -> Option<syn::ItemImpl> {
    let is_body = |token: &TokenTree| matches!(token, TokenTree::Group(group) if group.delimiter() == Delimiter::Brace);
    let header = tokens.iter().take_while(|token| !is_body(token)).cloned();
    let body = Group::new(Delimiter::Brace, TokenStream::new());
    syn::parse2(header.chain([body.into()]).collect()).ok()
}

fn attributes_and_name(item: &Item) -> (&[Attribute], Option<&Ident>) {
    match item {
        Item::Const(item) => (&item.attrs, Some(&item.ident)),
        Item::Enum(item) => (&item.attrs, Some(&item.ident)),
        Item::Fn(item) => (&item.attrs, Some(&item.sig.ident)),
        Item::ForeignMod(item) => (&item.attrs, None),
        Item::Impl(item) => (&item.attrs, None),
        Item::Macro(item) => (&item.attrs, item.ident.as_ref()),
        Item::Mod(item) => (&item.attrs, None),
        Item::Static(item) => (&item.attrs, Some(&item.ident)),
        Item::Struct(item) => (&item.attrs, Some(&item.ident)),
        Item::Trait(item) => (&item.attrs, Some(&item.ident)),
        Item::Type(item) => (&item.attrs, Some(&item.ident)),
        Item::Union(item) => (&item.attrs, Some(&item.ident)),
        Item::Use(item) => (&item.attrs, None),
        _ => (&[], None),
    }
}

fn is_test_only(attributes: &[Attribute]) -> bool {
    let mut conditions = attributes
        .iter()
        .filter(|attribute| attribute.path().is_ident("cfg"));
    conditions.any(|cfg| {
        cfg.parse_args()
            .is_ok_and(|condition| needs_test(&condition))
    })
}

/// Whether a `cfg` condition can hold only in a test build.
fn needs_test(condition: &Meta) -> bool {
    let Meta::List(list) = condition else {
        return condition.path().is_ident("test");
    };
    let parts = list.parse_args_with(Punctuated::<Meta, Token![,]>::parse_terminated);
    let parts = parts.unwrap_or_default();
    list.path.is_ident("all") && parts.iter().any(needs_test)
        || list.path.is_ident("any") && parts.iter().all(needs_test)
}
