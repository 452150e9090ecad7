//! Collects the functions that are marked `#[scenario]`, so that `main` can list and run them.

pub struct Registration {
    pub module: &'static str,
    pub function: &'static str,
    /// Each is `NAME` or `NAME=REASON`: see [`rsocket_tests::scenario`].
    pub options: &'static [&'static str],
    pub run: fn(),
}

inventory::collect!(Registration);

/// What `#[scenario]` expands to.
macro_rules! register {
    (($($option:ident $(= $reason:literal)?),* $(,)?) $function:ident) => {
        inventory::submit!(crate::registry::Registration {
            module: module_path!(),
            function: stringify!($function),
            options: &[$(concat!(stringify!($option) $(, "=", $reason)?)),*],
            run: $function,
        });
    };
}

impl Registration {
    /// `GROUP::NAME`, where the group is the innermost module.
    fn name(&self) -> String {
        let group = self.module.rsplit("::").next().expect("a module");
        format!("{group}::{}", self.function)
    }
}

pub fn find(name: &str) -> Option<&'static Registration> {
    inventory::iter::<Registration>().find(|scenario| scenario.name() == name)
}

/// Prints the lines that `Scenario::parse` reads.
pub fn list() {
    let line = |scenario: &Registration| {
        let name = scenario.name();
        [&[&*name, &*name], scenario.options].concat().join("\t")
    };
    let mut lines: Vec<_> = inventory::iter::<Registration>().map(line).collect();
    lines.sort();
    println!("{}", lines.join("\n"));
}
