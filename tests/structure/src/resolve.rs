//! Follows a path through modules, imports and re-exports to the module that defines its item.

use crate::source::{Crate, Form, ModulePath};

/// What a path leads to.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Target {
    pub module: ModulePath,
    /// `None` for the module itself.
    pub item: Option<String>,
    /// The modules whose `use` lines were followed on the way.
    pub through: Vec<ModulePath>,
}

impl Target {
    fn new(module: &[String], item: Option<&str>) -> Self {
        Self {
            module: module.to_vec(),
            item: item.map(str::to_owned),
            through: Vec::new(),
        }
    }
}

/// The targets of `path` in the module `from`: none if the path leaves the crate, and several if a
/// name is in several namespaces or has a definition for each `cfg`.
pub fn resolve(krate: &Crate, from: &[String], path: &[String]) -> Vec<Target> {
    let in_progress = Vec::new();
    Resolver { krate, in_progress }.follow(from, path)
}

struct Resolver<'a> {
    krate: &'a Crate,
    /// The look-ups that are under way, since imports may refer to one another.
    in_progress: Vec<(ModulePath, String)>,
}

impl Resolver<'_> {
    fn follow(&mut self, from: &[String], path: &[String]) -> Vec<Target> {
        let mut targets = vec![Target::new(from, None)];
        for (index, name) in path.iter().enumerate() {
            let mut next = Vec::new();
            for target in targets {
                // The rest of the path names a variant or an associated item.
                if target.item.is_some() {
                    next.push(target);
                    continue;
                }
                let mut found = self.look_up(&target.module, name);
                if found.is_empty() && index > 0 {
                    // A macro defines the item there, or the module re-exports another crate's.
                    found.push(Target::new(&target.module, Some(name)));
                }
                if index + 1 < path.len() && found.iter().any(|target| target.item.is_none()) {
                    found.retain(|target| target.item.is_none());
                }
                for found in &mut found {
                    found.through.extend_from_slice(&target.through);
                }
                next.extend(found);
            }
            targets = next;
        }
        targets
    }

    fn look_up(&mut self, module: &[String], name: &str) -> Vec<Target> {
        match (name, module) {
            ("crate", _) => return vec![Target::new(&[], None)],
            ("self", _) => return vec![Target::new(module, None)],
            ("super", [parent @ .., _]) => return vec![Target::new(parent, None)],
            _ => {}
        }
        let krate = self.krate;
        let Some(contents) = krate.modules.get(module) else {
            return Vec::new();
        };
        let mut found = Vec::new();
        let child = [module, &[name.to_owned()]].concat();
        if krate.modules.contains_key(&child) {
            found.push(Target::new(&child, None));
        }
        if contents.definitions.contains(name) {
            found.push(Target::new(module, Some(name)));
        }
        if let Some(home) = krate
            .exported_macros
            .get(name)
            .filter(|_| module.is_empty())
        {
            found.push(Target::new(home, Some(name)));
        }
        let key = (module.to_vec(), name.to_owned());
        if !self.in_progress.contains(&key) {
            self.in_progress.push(key);
            let imported = self.look_up_imported(module, name, found.is_empty());
            self.in_progress.pop();
            for mut target in imported {
                target.through.push(module.to_vec());
                found.push(target);
            }
        }
        found
    }

    /// Globs count only for a name that the module neither defines nor imports by name.
    fn look_up_imported(
        &mut self,
        module: &[String],
        wanted: &str,
        is_undefined: bool,
    ) -> Vec<Target> {
        let mentions = &self.krate.modules[module].mentions;
        let by_name: Vec<_> = mentions
            .iter()
            .filter(|mention| matches!(&mention.form, Form::Import { name, .. } if name == wanted))
            .collect();
        let mut found = Vec::new();
        for import in &by_name {
            found.extend(self.follow(module, &import.path));
        }
        if is_undefined && by_name.is_empty() {
            for glob in mentions.iter().filter(|mention| mention.form == Form::Glob) {
                for source in self.follow(module, &glob.path) {
                    if source.item.is_none() {
                        found.extend(self.look_up(&source.module, wanted));
                    }
                }
            }
        }
        found
    }
}
