//! Parsers for the values of command-line arguments.

use kernelyard::{Constraints, Value};

/// Reads `NAME=VALUE`.
pub fn assignment(text: &str) -> Result<(String, String), String> {
    let parts = text.split_once('=').filter(|(_, value)| !value.is_empty());
    let (name, value) = parts.ok_or("write it as NAME=VALUE")?;
    Ok((name.trim().into(), value.trim().into()))
}

/// Reads `OPERATION/KERNEL NAME=VALUE...`, with spaces or commas between.
pub fn pin(text: &str) -> Result<(String, Constraints), String> {
    let mut words = text.split([' ', ',']).filter(|word| !word.is_empty());
    let (operation, kernel) =
        words.next().and_then(|word| word.split_once('/')).ok_or("write it as OPERATION/KERNEL")?;
    let given: Vec<_> = words.map(assignment).collect::<Result<_, _>>()?;
    let values = Vec::from_iter(
        given
            .iter()
            .map(|(name, text)| (name.as_str(), text.parse().unwrap_or(Value::from(&**text)))),
    );
    Ok((operation.into(), Constraints::new().only_for(operation, &[]).pin(kernel, &values)))
}
