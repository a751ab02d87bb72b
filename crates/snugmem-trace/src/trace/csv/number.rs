//! Whole numbers, as spreadsheets write them in any country.

use crate::trace::Cause;

/// What may stand between thousands. The last is a no-break space in a Windows code page.
const GROUP_MARKS: [&[u8]; 10] = [
    b",",
    b".",
    b" ",
    b"'",
    b"_",
    "\u{a0}".as_bytes(),
    "\u{2009}".as_bytes(),
    "\u{202f}".as_bytes(),
    "\u{2019}".as_bytes(),
    b"\xa0",
];

/// One column of numbers.
///
/// They are whole, so `1.024` can only be 1024, and `1024.0` too. That leaves one doubt: `512.000`
/// is 512 in a column with three decimals. The column's other cells settle it.
pub(super) struct Numbers {
    name: &'static str,
    /// The mark that the file's separator shows to be no decimal point.
    group_mark: Option<u8>,
    has_three_decimals: Option<bool>,
}

impl Numbers {
    pub(super) fn new(name: &'static str, separator: u8) -> Self {
        Self {
            name,
            // Spreadsheets separate with semicolons where the comma is the decimal point.
            group_mark: match separator {
                b',' => Some(b','),
                b';' => Some(b'.'),
                _ => None,
            },
            has_three_decimals: None,
        }
    }

    pub(super) fn read(&mut self, cell: &[u8]) -> Result<u64, Cause> {
        if cell.is_empty() {
            return Err(Cause::MissingCell(self.name));
        }
        if let Some(number) = as_r_writes(cell) {
            return number.ok_or_else(|| Cause::Overflow(self.name, cell.into()));
        }
        let digits = if is_digits(cell) {
            self.has_three_decimals = Some(false);
            cell
        } else {
            self.whole_part(cell)?
        };
        let mut digits = digits.iter().filter(|it| it.is_ascii_digit());
        let add = |sum: u64, digit: &u8| sum.checked_mul(10)?.checked_add((digit - b'0').into());
        let number = digits.try_fold(0, add);
        number.ok_or_else(|| Cause::Overflow(self.name, cell.into()))
    }

    /// The part of `cell` whose digits are the number.
    fn whole_part<'a>(&mut self, cell: &'a [u8]) -> Result<&'a [u8], Cause> {
        let number = cell.strip_prefix(b"+").unwrap_or(cell);
        let zeros = number.iter().rev().take_while(|&&it| it == b'0').count();
        let before_decimals = match number[..number.len() - zeros] {
            [ref whole @ .., point @ (b'.' | b',')] if zeros > 0 && !whole.contains(&point) => {
                is_whole(whole).then_some((whole, point))
            }
            _ => None,
        };
        let (whole, has_three_decimals) = match (is_whole(number), before_decimals) {
            (true, None) => (number, false),
            (false, Some((whole, _))) => (whole, zeros == 3),
            (true, Some((whole, point))) => {
                let by_separator = (self.group_mark == Some(point)).then_some(false);
                match self.has_three_decimals.or(by_separator) {
                    Some(true) => (whole, true),
                    Some(false) => (number, false),
                    None => return Err(Cause::AmbiguousNumber(self.name, cell.into())),
                }
            }
            (false, None) if has_exponent(cell) => {
                let rounded = || Cause::RoundedNumber(self.name, cell.into());
                (every_digit(number).ok_or_else(rounded)?, false)
            }
            (false, None) => return Err(Cause::BadNumber(self.name, cell.into())),
        };
        self.has_three_decimals = Some(has_three_decimals);
        Ok(whole)
    }
}

fn is_digits(text: &[u8]) -> bool {
    !text.is_empty() && text.iter().all(u8::is_ascii_digit)
}

/// Whether `text` is digits alone, or in groups of three. In India all but the last have two.
fn is_whole(text: &[u8]) -> bool {
    let (first, rest) = text.split_at(text.iter().take_while(|it| it.is_ascii_digit()).count());
    let has_groups_of = |len: usize, mark: &[u8]| {
        let is_group = |group: &[u8], len| {
            let digits = group.strip_prefix(mark);
            digits.is_some_and(|it| it.len() == len && is_digits(it))
        };
        let (middle, last) = rest.split_at(rest.len().saturating_sub(mark.len() + 3));
        first.len() <= len
            && is_group(last, 3)
            && middle.chunks(mark.len() + len).all(|it| is_group(it, len))
    };
    match first {
        [_, ..] if rest.is_empty() => true,
        [] | [b'0', ..] => false,
        _ => (GROUP_MARKS.iter()).any(|mark| has_groups_of(3, mark) || has_groups_of(2, mark)),
    }
}

/// The value of one digit times a power of ten, such as `1e+05`, unless that overflows. R writes
/// round numbers so, and a spreadsheet that has rounded one writes a capital.
fn as_r_writes(cell: &[u8]) -> Option<Option<u64>> {
    let &[
        digit @ b'1'..=b'9',
        b'e',
        b'+',
        tens @ b'0'..=b'9',
        units @ b'0'..=b'9',
    ] = cell
    else {
        return None;
    };
    let power = 10u64.checked_pow((10 * (tens - b'0') + (units - b'0')).into());
    Some(power.and_then(|power| power.checked_mul((digit - b'0').into())))
}

fn has_exponent(cell: &[u8]) -> bool {
    let text = String::from_utf8_lossy(cell).replace(',', ".");
    text.contains(['e', 'E']) && text.parse::<f64>().is_ok()
}

/// The digits of a number such as `1.0240E+03`, if they go down to its units and it is whole.
fn every_digit(number: &[u8]) -> Option<&[u8]> {
    let (digits, exponent) = str::from_utf8(number).ok()?.split_once(['e', 'E'])?;
    let len = exponent.parse::<usize>().ok()?.checked_add(2)?;
    match digits.as_bytes().split_at_checked(len)? {
        (whole @ [b'0'..=b'9', b'.' | b',', ..], rest) => {
            rest.iter().all(|&it| it == b'0').then_some(whole)
        }
        _ => None,
    }
}
