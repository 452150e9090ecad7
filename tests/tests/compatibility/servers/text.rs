//! Makes the data that servers carry, and reads what their tools print.

/// Letters that depend on `seed` and on their position, so that no misplaced piece goes unseen.
pub fn letters(seed: usize, length: usize) -> String {
    let mut text = String::with_capacity(length + 16);
    let mut state = seed as u64;
    while text.len() < length {
        state = state.wrapping_mul(0x5851_F42D_4C95_7F2D).wrapping_add(1);
        text += &format!("{state:016x}");
    }
    text.truncate(length);
    text
}

#[track_caller]
pub fn number_after(label: &str, text: &str) -> u64 {
    let (_, rest) = text
        .split_once(label)
        .unwrap_or_else(|| panic!("no {label:?} in:\n{text}"));
    let digits = rest.split(|character: char| !character.is_ascii_digit());
    let number = digits.take(1).find_map(|digits| digits.parse().ok());
    number.unwrap_or_else(|| panic!("no number after {label:?} in:\n{text}"))
}

/// `assert_eq!` for texts that are too long to print.
#[track_caller]
pub fn assert_same(what: &str, found: &str, expected: &str) {
    if found == expected {
        return;
    }
    let pairs = found.bytes().zip(expected.bytes());
    let offset = pairs.take_while(|(left, right)| left == right).count();
    let excerpt = |text: &str| {
        let rest = &text.as_bytes()[offset..];
        String::from_utf8_lossy(&rest[..rest.len().min(80)]).into_owned()
    };
    panic!(
        "{what}: {} bytes where {} were expected, with {:?} for {:?} at {offset}",
        found.len(),
        expected.len(),
        excerpt(found),
        excerpt(expected)
    );
}
