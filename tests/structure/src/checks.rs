//! The rules that the product's source must keep. Each check returns a description of each violation.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use syn::{GenericArgument, PathArguments, Type};

use crate::resolve::resolve;
use crate::source::{Crate, Form, Mention, Module, ModulePath, segments};

const MOST_FILES_FOR_A_TYPE: usize = 6;

/// Paths that do I/O, read a clock or take a lock, with all that is under them.
const SIDE_EFFECTS: [&str; 31] = [
    "dbg",
    "eprint",
    "eprintln",
    "libc",
    "once_cell",
    "parking_lot",
    "print",
    "println",
    "rsocket_cm",
    "rsocket_providers",
    "rsocket_sys",
    "rustix::event",
    "rustix::fd",
    "rustix::fs",
    "rustix::io",
    "rustix::net",
    "rustix::pipe",
    "rustix::process",
    "rustix::stdio",
    "rustix::thread",
    "rustix::time",
    "std::env",
    "std::fs",
    "std::io",
    "std::net",
    "std::os",
    "std::process",
    "std::sync",
    "std::thread",
    "std::time",
    "tokio",
];

/// The plain values among [`SIDE_EFFECTS`].
const PLAIN_VALUES: [&str; 17] = [
    "rsocket_sys::fault_point",
    "rsocket_sys::fault_version",
    "rustix::io::Errno",
    "rustix::io::Result",
    "std::io::Error",
    "std::io::ErrorKind",
    "std::io::IoSlice",
    "std::io::IoSliceMut",
    "std::io::Result",
    "std::net::IpAddr",
    "std::net::Ipv4Addr",
    "std::net::Ipv6Addr",
    "std::net::Shutdown",
    "std::net::SocketAddr",
    "std::sync::Arc",
    "std::sync::atomic",
    "std::time::Duration",
];

/// One module's use of another.
struct Import<'a> {
    from: &'a ModulePath,
    to: ModulePath,
    mention: &'a Mention,
}

impl Import<'_> {
    fn describe(&self, krate: &Crate) -> String {
        let (from, to) = (
            &krate.modules[self.from].file,
            &krate.modules[&self.to].file,
        );
        let (line, path) = (self.mention.line, self.mention.path.join("::"));
        format!("{from}:{line}: `{path}` leads to {to}")
    }
}

/// Every use of one file by another.
///
/// A path counts for the file that defines its item. A path through the re-export of an enclosing
/// module counts for that module too, so a `mod.rs` cannot join the files that it re-exports.
fn imports(krate: &Crate) -> Vec<Import<'_>> {
    let mut imports = Vec::new();
    for (from, module) in &krate.modules {
        for mention in &module.mentions {
            for target in resolve(krate, from, &mention.path) {
                let mut used = target.through;
                used.retain(|module| from.starts_with(module));
                // Naming a module uses nothing of it yet: the paths that go on from that name do.
                let takes_all = matches!(
                    mention.form,
                    Form::Glob
                        | Form::Import {
                            is_public: true,
                            ..
                        }
                );
                if target.item.is_some() || takes_all {
                    used.push(target.module);
                }
                used.retain(|to| krate.modules[to].file != module.file);
                imports.extend(used.into_iter().map(|to| Import { from, to, mention }));
            }
        }
    }
    imports
}

/// For each file, the files that it imports, with the first import of each.
type Graph<'a> = BTreeMap<&'a str, BTreeMap<&'a str, &'a Import<'a>>>;

/// The shortest cycle through each file that is on one, shortest first.
pub fn import_cycles(krate: &Crate) -> Vec<String> {
    let imports = imports(krate);
    let mut graph = Graph::new();
    for import in &imports {
        let (from, to) = (&krate.modules[import.from], &krate.modules[&import.to]);
        graph
            .entry(&from.file)
            .or_default()
            .entry(&to.file)
            .or_insert(import);
    }
    let mut cycles = BTreeSet::new();
    for mut cycle in graph.keys().filter_map(|file| shortest_cycle(&graph, file)) {
        let first = (0..cycle.len()).min_by_key(|&index| cycle[index]);
        cycle.rotate_left(first.unwrap_or(0));
        cycles.insert((cycle.len(), cycle));
    }
    let describe = |(length, cycle): (usize, Vec<&str>)| {
        let step = |index: usize| graph[cycle[index]][cycle[(index + 1) % length]].describe(krate);
        let steps: Vec<_> = (0..length).map(step).collect();
        format!(
            "import cycle of {length} files:\n    {}",
            steps.join("\n    ")
        )
    };
    cycles.into_iter().map(describe).collect()
}

/// A breadth-first search from `start` back to itself.
fn shortest_cycle<'a>(graph: &Graph<'a>, start: &'a str) -> Option<Vec<&'a str>> {
    let mut seen = BTreeSet::new();
    let mut routes = VecDeque::from([vec![start]]);
    while let Some(route) = routes.pop_front() {
        for &next in graph
            .get(route.last()?)
            .into_iter()
            .flat_map(BTreeMap::keys)
        {
            if next == start {
                return Some(route);
            }
            if seen.insert(next) {
                routes.push_back([&route[..], &[next]].concat());
            }
        }
    }
    None
}

/// Imports from a later layer, and top-level modules that are in no layer.
pub fn backward_imports(krate: &Crate, layers: &[&str]) -> Vec<String> {
    let rank = |module: &[String]| {
        let top = module.first()?;
        layers.iter().position(|layer| layer == top)
    };
    let mut found = Vec::new();
    for (path, module) in &krate.modules {
        if path.len() == 1 && rank(path).is_none() {
            found.push(format!(
                "{}: `{}` is missing from the order of layers",
                module.file, path[0]
            ));
        }
    }
    let mut reported = BTreeSet::new();
    for import in imports(krate) {
        if let (Some(from), Some(to)) = (rank(import.from), rank(&import.to))
            && from < to
            && reported.insert((import.from, import.to.clone()))
        {
            let (from, to, place) = (layers[from], layers[to], import.describe(krate));
            found.push(format!("{place}, but `{from}` comes before `{to}`"));
        }
    }
    found
}

/// A type's defining module, and its name there.
type TypeName = (ModulePath, String);

/// Types whose `impl` blocks are in too many files.
pub fn scattered_types(krate: &Crate) -> Vec<String> {
    let blocks = || {
        let modules = krate.modules.iter();
        modules
            .flat_map(|(path, module)| module.impls.iter().map(move |block| (path, module, block)))
    };
    let is_deref = |block: &syn::ItemImpl| {
        let name = block
            .trait_
            .as_ref()
            .and_then(|(_, path, _)| path.segments.last());
        name.is_some_and(|name| name.ident == "Deref")
    };
    let pointers = blocks()
        .filter(|(_, _, block)| is_deref(block))
        .filter_map(|(path, _, block)| owner(krate, path, &block.self_ty, &BTreeSet::new()))
        .collect();
    let mut places = BTreeMap::<TypeName, BTreeMap<&str, usize>>::new();
    for (path, module, block) in blocks() {
        if let Some(owner) = owner(krate, path, &block.self_ty, &pointers) {
            let line = block.impl_token.span.start().line;
            places
                .entry(owner)
                .or_default()
                .entry(&module.file)
                .or_insert(line);
        }
    }
    places.retain(|_, files| files.len() > MOST_FILES_FOR_A_TYPE);
    let describe = |((_, name), files): (TypeName, BTreeMap<&str, usize>)| {
        let places: Vec<_> = files
            .iter()
            .map(|(file, line)| format!("{file}:{line}"))
            .collect();
        format!(
            "`{name}` has methods in {} files:\n    {}",
            files.len(),
            places.join("\n    ")
        )
    };
    places.into_iter().map(describe).collect()
}

/// The type of this crate that an `impl` for `written` gives methods to.
///
/// That is `X` for `&X`, for an alias of `X`, for another crate's wrapper such as `Arc<X>`, and for
/// `P<X>` where `P` is among `pointers`.
fn owner(
    krate: &Crate,
    module: &[String],
    written: &Type,
    pointers: &BTreeSet<TypeName>,
) -> Option<TypeName> {
    let path = match written {
        Type::Reference(reference) => return owner(krate, module, &reference.elem, pointers),
        Type::Path(written) => &written.path,
        _ => return None,
    };
    let mut targets = resolve(krate, module, &segments(path)).into_iter();
    let named = targets.find_map(|target| Some((target.module, target.item?)));
    if let Some((home, name)) = &named {
        if let Some(aliased) = krate.modules[home].type_aliases.get(name) {
            return owner(krate, home, aliased, pointers);
        }
        if !pointers.contains(&(home.clone(), name.clone())) {
            return named;
        }
    }
    let PathArguments::AngleBracketed(arguments) = &path.segments.last()?.arguments else {
        return named;
    };
    let pointee = arguments.args.iter().find_map(|argument| match argument {
        GenericArgument::Type(pointee) => owner(krate, module, pointee, pointers),
        _ => None,
    });
    pointee.or(named)
}

pub fn hidden_items(krate: &Crate) -> Vec<String> {
    let mut found = Vec::new();
    for Module {
        file, hidden_lines, ..
    } in krate.modules.values()
    {
        found.extend(
            hidden_lines
                .iter()
                .map(|line| format!("{file}:{line}: `#[doc(hidden)]`")),
        );
    }
    found
}

/// I/O, clocks and locks that are named under the top-level module `layer`.
pub fn side_effects(krate: &Crate, layer: &str) -> Vec<String> {
    let is_under =
        |path: &str, prefix: &str| path == prefix || path.starts_with(&format!("{prefix}::"));
    let mut found = Vec::new();
    for (module_path, module) in &krate.modules {
        if module_path.first().is_none_or(|top| top != layer) {
            continue;
        }
        for mention in &module.mentions {
            let path = full_path(module, mention);
            // `use std::io` is judged by the paths that go on from it.
            let is_plain = |value: &&str| {
                is_under(&path, value) || mention.form != Form::Glob && is_under(value, &path)
            };
            if SIDE_EFFECTS.iter().any(|prefix| is_under(&path, prefix))
                && !PLAIN_VALUES.iter().any(is_plain)
            {
                let (file, line) = (&module.file, mention.line);
                found.push(format!(
                    "{file}:{line}: `{path}` is I/O, a clock or a lock, in `{layer}`"
                ));
            }
        }
    }
    found
}

/// Spells out a path that starts with an imported name.
fn full_path(module: &Module, mention: &Mention) -> String {
    let Some((first, rest)) = mention.path.split_first() else {
        return String::new();
    };
    let mut imports = module.mentions.iter();
    match imports.find(|import| matches!(&import.form, Form::Import { name, .. } if name == first))
    {
        Some(import) => [&import.path, rest].concat().join("::"),
        None => mention.path.join("::"),
    }
}
