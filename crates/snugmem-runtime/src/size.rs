//! Sizes as people type them.

/// Digits after the point that can be worth a byte, with room to spare.
const MOST_DECIMALS: usize = 18;

/// Why a text is not a size.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SizeError {
    /// It does not begin with a number.
    #[error("expected a size such as 16GiB, \"16 GB\", 1.5g or a byte count")]
    NotANumber,
    /// It is negative.
    #[error("a size cannot be negative")]
    Negative,
    /// It has a comma.
    #[error("a comma is ambiguous: use a point for decimals, and nothing between thousands")]
    Comma,
    /// Its unit is unknown.
    #[error("unknown unit {0:?}: use k, m, g or t, alone or followed by iB or B")]
    Unit(String),
    /// It is a fraction with no unit.
    #[error("a byte count must be whole: is the unit missing?")]
    PartOfAByte,
    /// It does not fit 64 bits.
    #[error("the size is too large for 64 bits")]
    Overflow,
}

/// Reads a size exactly, and rounds it down to whole bytes.
///
/// # Errors
///
/// If the text is not a byte count, or a number and a unit.
pub fn parse(text: &str) -> Result<u64, SizeError> {
    let text = text.trim();
    if text.starts_with('-') {
        return Err(SizeError::Negative);
    }
    if text.contains(',') {
        return Err(SizeError::Comma);
    }
    let unit = text.trim_start_matches(|c: char| c.is_ascii_digit() || c == '.');
    let number = &text[..text.len() - unit.len()];
    let (whole, decimals) = number.split_once('.').unwrap_or((number, ""));
    if whole.len() + decimals.len() == 0 || decimals.contains('.') {
        return Err(SizeError::NotANumber);
    }
    let unit = unit.trim_start();
    let unit = unit_bytes(unit).ok_or_else(|| SizeError::Unit(unit.to_owned()))?;
    let decimals = decimals.trim_end_matches('0');
    if unit == 1 && !decimals.is_empty() {
        return Err(SizeError::PartOfAByte);
    }
    let decimals = &decimals[..decimals.len().min(MOST_DECIMALS)];
    format!("0{whole}{decimals}")
        .parse::<u128>()
        .ok()
        .and_then(|digits| digits.checked_mul(unit))
        .and_then(|scaled| u64::try_from(scaled / 10u128.pow(decimals.len() as u32)).ok())
        .ok_or(SizeError::Overflow)
}

fn unit_bytes(unit: &str) -> Option<u128> {
    let unit = unit.to_ascii_lowercase();
    if matches!(unit.as_str(), "" | "b" | "byte" | "bytes") {
        return Some(1);
    }
    let (prefix, rest) = unit.split_at_checked(1)?;
    let base: u128 = match rest {
        "" | "i" | "ib" => 1024,
        "b" => 1000,
        _ => return None,
    };
    Some(base.pow("kmgtp".find(prefix)? as u32 + 1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_sizes_as_people_type_them() {
        for (text, bytes) in [
            ("0", 0),
            ("4096", 4096),
            ("512 bytes", 512),
            ("16GiB", 16 << 30),
            (" 16 gib ", 16 << 30),
            ("16Gi", 16 << 30),
            ("16 GB", 16_000_000_000),
            ("1.5g", 3 << 29),
            (".5K", 512),
            ("1.1k", 1126),
            ("8.2GB", 8_200_000_000),
            ("1.99999999999999999999999999999999999999999k", 2047),
            ("18446744073709551615", u64::MAX),
        ] {
            assert_eq!(parse(text), Ok(bytes), "{text}");
        }
    }

    #[test]
    fn refuses_the_rest_by_name() {
        for (text, error) in [
            ("", SizeError::NotANumber),
            ("GiB", SizeError::NotANumber),
            ("1.2.3g", SizeError::NotANumber),
            ("inf", SizeError::NotANumber),
            ("-1g", SizeError::Negative),
            ("1,5g", SizeError::Comma),
            ("16 gigs", SizeError::Unit("gigs".into())),
            ("1e9", SizeError::Unit("e9".into())),
            ("1µ", SizeError::Unit("µ".into())),
            ("1.5", SizeError::PartOfAByte),
            ("18446744073709551616", SizeError::Overflow),
            ("16777216TiB", SizeError::Overflow),
            (&"9".repeat(60), SizeError::Overflow),
        ] {
            assert_eq!(parse(text), Err(error), "{text}");
        }
    }
}
