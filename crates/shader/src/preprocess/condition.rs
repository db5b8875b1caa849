//! The value of an `#if`, once its macros are expanded. The rules are C's, except that two words may
//! be compared, as in `T == f16`.

/// From the lowest precedence to the highest.
const OPERATORS: [&[&str]; 10] = [
    &["||"],
    &["&&"],
    &["|"],
    &["^"],
    &["&"],
    &["==", "!="],
    &["<=", ">=", "<", ">"],
    &["<<", ">>"],
    &["+", "-"],
    &["*", "/", "%"],
];

/// How deeply brackets and signs may nest.
const MAX_DEPTH: usize = 32;

#[derive(Clone, Copy, PartialEq)]
enum Operand<'a> {
    Number(i64),
    /// A name that is no macro. As a number it is 0.
    Word(&'a str),
}

impl Operand<'_> {
    fn number(self) -> i64 {
        if let Self::Number(number) = self { number } else { 0 }
    }
}

/// `None` if it is no expression.
pub(super) fn holds(text: &str) -> Option<bool> {
    let mut parser = Parser(text);
    let value = parser.binary(0, 0)?;
    if parser.0.trim().is_empty() { Some(value.number() != 0) } else { None }
}

/// The text that is left.
struct Parser<'a>(&'a str);

impl<'a> Parser<'a> {
    fn binary(&mut self, level: usize, depth: usize) -> Option<Operand<'a>> {
        let Some(operators) = OPERATORS.get(level) else { return self.unary(depth) };
        let mut left = self.binary(level + 1, depth)?;
        while let Some(operator) = self.next_operator().filter(|it| operators.contains(it)) {
            self.take(operator);
            left = Operand::Number(apply(operator, left, self.binary(level + 1, depth)?));
        }
        Some(left)
    }

    fn next_operator(&self) -> Option<&'static str> {
        let all = OPERATORS.into_iter().flatten().copied();
        all.filter(|it| self.0.trim_start().starts_with(it)).max_by_key(|it| it.len())
    }

    fn unary(&mut self, depth: usize) -> Option<Operand<'a>> {
        if depth > MAX_DEPTH {
            return None;
        }
        if self.take("(") {
            let inner = self.binary(0, depth + 1)?;
            return if self.take(")") { Some(inner) } else { None };
        }
        if let Some(sign) = ["!", "-", "~", "+"].into_iter().find(|sign| self.take(sign)) {
            let number = self.unary(depth + 1)?.number();
            return Some(Operand::Number(match sign {
                "!" => (number == 0).into(),
                "-" => number.wrapping_neg(),
                "~" => !number,
                _ => number,
            }));
        }
        let (text, word) = (self.0.trim_start(), |c: char| c.is_alphanumeric() || c == '_');
        let end = text.find(|c| !word(c)).unwrap_or(text.len());
        self.0 = &text[end..];
        match &text[..end] {
            "" => None,
            flag @ ("true" | "false") => Some(Operand::Number((flag == "true").into())),
            digits if digits.starts_with(char::is_numeric) => {
                let digits = digits.trim_end_matches(['u', 'i', 'U', 'l', 'L']);
                let (digits, radix) = digits.strip_prefix("0x").map_or((digits, 10), |it| (it, 16));
                i64::from_str_radix(digits, radix).ok().map(Operand::Number)
            }
            word => Some(Operand::Word(word)),
        }
    }

    fn take(&mut self, symbol: &str) -> bool {
        self.0.trim_start().strip_prefix(symbol).map(|rest| self.0 = rest).is_some()
    }
}

fn apply(operator: &str, left: Operand<'_>, right: Operand<'_>) -> i64 {
    let (a, b) = (left.number(), right.number());
    let is_equal = match (left, right) {
        (Operand::Word(_), Operand::Word(_)) => left == right,
        _ => a == b,
    };
    match operator {
        "||" => (a != 0 || b != 0).into(),
        "&&" => (a != 0 && b != 0).into(),
        "|" => a | b,
        "^" => a ^ b,
        "&" => a & b,
        "==" => is_equal.into(),
        "!=" => (!is_equal).into(),
        "<=" => (a <= b).into(),
        ">=" => (a >= b).into(),
        "<" => (a < b).into(),
        ">" => (a > b).into(),
        "<<" => a.wrapping_shl(b as u32),
        ">>" => a.wrapping_shr(b as u32),
        "+" => a.wrapping_add(b),
        "-" => a.wrapping_sub(b),
        "*" => a.wrapping_mul(b),
        // A division by zero may be on the side of an `&&` that does not count.
        "/" => a.checked_div(b).unwrap_or(0),
        _ => a.checked_rem(b).unwrap_or(0),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn conditions_have_the_precedence_of_c() {
        for text in [
            "1 + 2 * 3 == 7",
            "1 << 2 < 5 && !(3 & 4)",
            "0 && 1 / 0 || 0x10u % 5 == 1",
            "f16 == f16 && f16 != f32 && UNKNOWN == 0",
            "-2 - -3 == true",
        ] {
            assert_eq!(holds(text), Some(true), "{text}");
            assert_eq!(holds(&format!("!({text})")), Some(false), "{text}");
        }
        for text in ["", "1 +", "(1", "1 1", "1.5", &"(".repeat(100_000)] {
            assert_eq!(holds(text), None);
        }
    }
}
