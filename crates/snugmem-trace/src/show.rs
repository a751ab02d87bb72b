//! Sizes, counts and names as people read them.

const BINARY_UNITS: [&str; 5] = ["KiB", "MiB", "GiB", "TiB", "PiB"];

/// Writes a size in the largest binary unit that it fills, such as `1.50 GiB`.
pub fn size(bytes: u64) -> String {
    let power = (bytes.max(1).ilog(1024) as usize).min(BINARY_UNITS.len());
    match power.checked_sub(1) {
        None => format!("{bytes} B"),
        Some(index) => {
            let amount = bytes as f64 / (1u64 << (10 * power)) as f64;
            format!("{amount:.2} {}", BINARY_UNITS[index])
        }
    }
}

/// Writes a size that must be enough, so it is rounded up.
pub(crate) fn size_at_least(bytes: u64) -> String {
    let hundredth = (1 << (10 * bytes.max(1).ilog(1024))) / 100;
    size(bytes.saturating_add(hundredth / 2))
}

/// Writes a number with commas between its thousands.
pub(crate) fn number(value: u64) -> String {
    match value / 1000 {
        0 => value.to_string(),
        thousands => format!("{},{:03}", number(thousands), value % 1000),
    }
}

/// Writes a number of things, such as `1 block` or `2,048 blocks`.
pub(crate) fn count(value: u64, noun: &str) -> String {
    let plural = if value == 1 { "" } else { "s" };
    format!("{} {noun}{plural}", number(value))
}

/// Escapes the characters that a terminal would obey, or that reorder the text round them.
pub(crate) fn inert(text: &str) -> String {
    let mut inert = String::with_capacity(text.len());
    for c in text.chars() {
        let reorders = matches!(
            c,
            '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}'
        ) || matches!(c, '\u{2066}'..='\u{2069}');
        if c.is_control() || reorders {
            inert.extend(c.escape_default());
        } else {
            inert.push(c);
        }
    }
    inert
}

/// Cuts the middle out of a text that has more than `most` characters.
pub(crate) fn shortened(text: &str, most: usize) -> String {
    let length = text.chars().count();
    if length <= most {
        return text.to_owned();
    }
    let head = text.chars().take(most / 4);
    let tail = text.chars().skip(length - (most - most / 4 - 3));
    head.chain("...".chars()).chain(tail).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_has_the_largest_unit() {
        let shown = [0, 1023, 1024, 3 << 29, u64::MAX].map(size);
        assert_eq!(
            shown,
            ["0 B", "1023 B", "1.00 KiB", "1.50 GiB", "16384.00 PiB"]
        );
    }

    #[test]
    fn a_size_that_must_be_enough_is_rounded_up() {
        let shown = [7, 2 << 20, 1 << 30, (1 << 30) + (2 << 20)].map(size_at_least);
        assert_eq!(shown, ["7 B", "2.00 MiB", "1.00 GiB", "1.01 GiB"]);
    }

    #[test]
    fn counts_have_commas_and_plurals() {
        let shown = [0, 1, 1_002_003].map(|value| count(value, "block"));
        assert_eq!(shown, ["0 blocks", "1 block", "1,002,003 blocks"]);
    }

    #[test]
    fn names_are_inert_and_short() {
        assert_eq!(
            inert("é\\\x1b[2J\n\u{9b}\u{202e}"),
            r"é\\u{1b}[2J\n\u{9b}\u{202e}"
        );
        assert_eq!(shortened("ééééé/long/train.py", 16), "éééé.../train.py");
    }
}
