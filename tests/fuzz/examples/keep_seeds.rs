//! Copies to `seeds` the shortest input of the corpus for each goal that no seed reaches.

use std::fs;
use std::path::Path;

fn inputs(folder: &Path) -> Vec<Vec<u8>> {
    let files = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut inputs: Vec<_> = files.flat_map(|file| fs::read(file.path())).collect();
    inputs.sort_by_key(Vec::len);
    inputs
}

fn main() -> std::io::Result<()> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    for target in rsocket_fuzz::TARGETS {
        let [seeds, corpus] = ["seeds", "corpus"].map(|folder| root.join(folder).join(target.name));
        let mut reached: Vec<_> = inputs(&seeds)
            .iter()
            .flat_map(|seed| target.run(seed))
            .collect();
        for input in inputs(&corpus) {
            let goals = target.run(&input);
            if let Some(goal) = goals.iter().find(|goal| !reached.contains(goal)) {
                fs::write(seeds.join(goal.replace(' ', "-")), input)?;
                reached.extend(goals);
            }
        }
    }
    Ok(())
}
