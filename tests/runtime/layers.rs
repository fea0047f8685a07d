//! The actors' modules import in one direction, and know no engine by name.

use std::collections::BTreeMap;
use std::path::Path;

/// Each module's source without its tests, by its name. A folder is one module.
fn modules(folder: &Path) -> BTreeMap<String, String> {
    let source = |path: &Path| match std::fs::read_to_string(path) {
        Ok(text) => text.split("#[cfg(test)]").next().unwrap().to_owned(),
        Err(_) => modules(path).into_values().collect(),
    };
    let paths = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.map(|path| (path.file_stem().unwrap().to_str().unwrap().to_owned(), source(&path))).collect()
}

/// The first name of each path that starts with `prefix`, with a list in braces taken apart.
fn named_after<'a>(source: &'a str, prefix: &str) -> Vec<&'a str> {
    let first_word = |path: &'a str| path.trim().split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap();
    let paths = source.split(prefix).skip(1).flat_map(|rest| match rest.strip_prefix('{') {
        Some(list) => list.split('}').next().unwrap().split(',').collect(),
        None => vec![rest],
    });
    paths.map(first_word).collect()
}

#[test]
fn each_module_imports_only_those_listed_before_it() {
    for folder in ["src/actors", "src/actors/actor"] {
        let mut modules = modules(&Path::new(env!("CARGO_MANIFEST_DIR")).join(folder));
        let root = modules.remove("mod").unwrap();
        let order: Vec<&str> = root.lines().filter_map(|line| line.split_once("mod ")?.1.strip_suffix(';')).collect();
        assert_eq!(order.len(), modules.len());
        for (position, name) in order.iter().enumerate() {
            let source = &modules[*name];
            let imports = match (folder, *name) {
                ("src/actors", "actor") => {
                    [named_after(source, "crate::actors::"), named_after(source, "super::")].concat()
                }
                _ => named_after(source, "use super::"),
            };
            let is_allowed =
                |import: &&str| order[..position].contains(import) || (*name == "actor" && !order.contains(import));
            let later: Vec<&str> = imports.into_iter().filter(|import| !is_allowed(import)).collect();
            assert!(later.is_empty(), "{folder}/{name} imports {later:?}");
            assert!(
                !["cuda", "nccl"].iter().any(|word| source.to_lowercase().contains(word)),
                "{name} names an engine"
            );
        }
    }
}
