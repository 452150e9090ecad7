//! Parses the values of settings as people type them: words, lists and sizes. An error is the text
//! that says what was expected.

/// Strips the spaces around a value, and the quotes that a file of variables can leave there.
pub fn unquote(value: &str) -> &str {
    let value = value.trim();
    let inside = |quote| value.strip_prefix(quote)?.strip_suffix(quote);
    inside('"').or_else(|| inside('\'')).unwrap_or(value).trim()
}

pub fn words(list: &str) -> impl Iterator<Item = &str> {
    list.split(|letter: char| letter.is_whitespace() || [',', ';'].contains(&letter))
        .map(|word| word.trim_matches(['"', '\'']))
        .filter(|word| !word.is_empty())
}

pub fn choose<T: Copy>(word: &str, choices: &[(&str, T)]) -> Result<T, String> {
    let is_chosen = |(name, _): &&(&str, T)| name.eq_ignore_ascii_case(word.trim());
    let names = || Vec::from_iter(choices.iter().map(|&(name, _)| name)).join(", ");
    let chosen = choices.iter().find(is_chosen).map(|&(_, value)| value);
    chosen.ok_or_else(|| format!("choose from {}", names()))
}

pub fn count(text: &str) -> Result<usize, String> {
    scaled(text).ok_or_else(|| "use a whole number, such as 2000 or 64k".into())
}

pub fn size(text: &str) -> Result<usize, String> {
    scaled(text.trim().strip_suffix(['b', 'B']).unwrap_or(text.trim()))
        .ok_or_else(|| "use a whole number of bytes, or of K, M or G, such as 256M".into())
}

/// Parses a number with an optional unit. Every unit is a power of 1,024.
fn scaled(text: &str) -> Option<usize> {
    let digits = text.find(|letter: char| !letter.is_ascii_digit());
    let (number, unit) = text.split_at(digits.unwrap_or(text.len()));
    let shift = match &*unit.trim().to_ascii_lowercase() {
        "" => 0,
        "k" | "ki" => 10,
        "m" | "mi" => 20,
        "g" | "gi" => 30,
        _ => return None,
    };
    number.parse::<usize>().ok()?.checked_mul(1 << shift)
}
