//! A table of shapes, as a person or a spreadsheet saves it.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use csv::StringRecord;
use kernelyard::{Operation, Result, Value};

use crate::error::{file_error, usage_error};
use crate::files::read_text;
use crate::shape::Shape;

const SEPARATORS: [u8; 4] = [b',', b';', b'\t', b'|'];

/// The shapes in the rows where each of `filters` (a column and a value) holds.
pub fn read(
    path: &Path,
    operation: &Arc<Operation>,
    filters: &[(String, String)],
) -> Result<Vec<Shape>> {
    let text = read_text(path)?;
    let names = |row: &StringRecord, name: &String| row.iter().any(|title| is_title(title, name));
    let (header, mut rows) =
        split(&text, |row| operation.dimensions().iter().all(|name| names(row, name))).ok_or_else(
            || {
                let (name, dimensions) = (operation.name(), operation.dimensions().join("`, `"));
                file_error(
                    path,
                    format!(
                        "no row is a header with the columns `{dimensions}`, which {name} needs"
                    ),
                )
            },
        )?;
    let column = |name: &str| {
        let mut matches = header.iter().enumerate().filter(|(_, title)| is_title(title, name));
        match (matches.next(), matches.next()) {
            (_, Some(_)) => Err(file_error(path, format!("there are two columns `{name}`"))),
            (only, None) => Ok(only.map(|(index, _)| index)),
        }
    };

    // A quote that is never closed takes every later line into its cell.
    if let Some(last) =
        rows.last().filter(|last| last.iter().any(|cell| cell.contains(['\n', '\r'])))
        && text[start(last)..].matches('"').count() % 2 == 1
    {
        return Err(file_error(
            path,
            format!("line {}: a quote is never closed", line(last, &text)),
        ));
    }

    let mut used = BTreeSet::new();
    for (name, wanted) in filters {
        let titles = header.iter().collect::<Vec<_>>().join(", ");
        let index = column(name)?.ok_or_else(|| {
            usage_error(format!("--where: there is no column `{name}` among {titles}"))
        })?;
        let seen: BTreeSet<String> = rows.iter().map(|row| cell(row, index).to_owned()).collect();
        rows.retain(|row| is_match(cell(row, index), wanted));
        if rows.is_empty() {
            let seen = Vec::from_iter(seen.into_iter().take(20)).join(", ");
            return Err(usage_error(format!(
                "--where: no row has {name}={wanted}; the column has {seen}"
            )));
        }
        used.insert(index);
    }
    if rows.is_empty() {
        return Err(file_error(path, "the table has no rows under its header"));
    }

    let mut columns = Vec::new();
    for name in operation.variables() {
        columns.extend(column(name)?.map(|index| (name, index)));
    }
    used.extend(columns.iter().map(|(_, index)| index));
    // Otherwise a misspelt scalar would silently take its default.
    if operation.scalars().iter().any(|arg| columns.iter().all(|(name, _)| *name != arg.name)) {
        for (_, title) in header
            .iter()
            .enumerate()
            .filter(|(index, title)| !used.contains(index) && !title.is_empty())
        {
            tracing::warn!(
                "{}: the column `{title}` is no dimension or scalar, and is ignored",
                path.display()
            );
        }
    }

    let shape = |row: &StringRecord| -> Result<Shape, String> {
        if row.iter().skip(header.len()).any(|cell| !cell.is_empty()) {
            return Err(format!("it has {} cells, and the header has {}", row.len(), header.len()));
        }
        let mut values = Vec::new();
        for &(name, index) in columns.iter().filter(|&&(_, index)| !cell(row, index).is_empty()) {
            if operation.dimensions().iter().any(|dimension| dimension == name)
                && has_thousands(cell(row, index))
            {
                let cell = cell(row, index);
                return Err(format!(
                    "`{name}` is {cell}, which can be read two ways; write digits alone"
                ));
            }
            values.push((
                name.to_owned(),
                value(cell(row, index)).map_err(|error| format!("`{name}`: {error}"))?,
            ));
        }
        Shape::new(operation, &values).map_err(|error| error.to_string())
    };
    let located =
        |row: &StringRecord, error| file_error(path, format!("line {}: {error}", line(row, &text)));
    rows.iter().map(|row| shape(row).map_err(|error| located(row, error))).collect()
}

/// Finds the first row that `is_header`, trying each separator. Returns it with the data rows below
/// it.
pub fn split(
    text: &str,
    is_header: impl Fn(&StringRecord) -> bool,
) -> Option<(StringRecord, Vec<StringRecord>)> {
    SEPARATORS.iter().find_map(|&separator| {
        let mut options = csv::ReaderBuilder::new();
        options.delimiter(separator).has_headers(false).flexible(true).trim(csv::Trim::All);
        let mut rows = options.from_reader(text.as_bytes()).into_records().flatten();
        let header = rows.find(&is_header)?;
        // Tables that were pasted together repeat their header, and a spreadsheet adds a total.
        let is_repeat = |row: &StringRecord| {
            row.len() == header.len() && row.iter().zip(&header).all(|(a, b)| is_title(a, b))
        };
        let has_data = |row: &StringRecord| {
            row.iter().any(|cell| !cell.is_empty())
                && !is_repeat(row)
                && !is_title(&row[0], "total")
        };
        let (comments, rows): (Vec<_>, _) =
            rows.filter(has_data).partition(|row| row[0].starts_with('#'));
        // A full row that starts with `#` may be a spreadsheet error such as `#REF!`, so it gets a
        // warning.
        let mut whole =
            comments.iter().filter(|row| row.len() >= header.len() && !cell(row, 1).is_empty());
        if let Some(first) = whole.next() {
            let (line, count) = (line(first, text), 1 + whole.count());
            tracing::warn!(
                "line {line} starts with `{}`, so it is skipped as a comment ({count} in all)",
                &first[0]
            );
        }
        Some((header, rows))
    })
}

/// Whether a column's title matches a name. Case is ignored, spaces and hyphens match underscores,
/// and the `# ` that NumPy puts before a header is skipped.
fn is_title(title: &str, name: &str) -> bool {
    let plain =
        |text: &str| text.trim_start_matches(['#', ' ']).to_lowercase().replace([' ', '-'], "_");
    plain(title) == plain(name)
}

fn is_match(cell: &str, wanted: &str) -> bool {
    let number = |text| value(text).ok()?.as_i64();
    cell.to_lowercase() == wanted.to_lowercase()
        || number(cell).is_some_and(|n| Some(n) == number(wanted))
}

pub fn cell(row: &StringRecord, index: usize) -> &str {
    row.get(index).unwrap_or_default()
}

/// Whether a point or a comma in a number may be there to mark thousands.
pub fn has_thousands(cell: &str) -> bool {
    let is_group =
        |digits: &str| digits.len() == 3 && digits.bytes().all(|byte| byte.is_ascii_digit());
    cell.rsplit_once(['.', ',']).is_some_and(|(_, last)| is_group(last))
}

/// A spreadsheet may save a flag as a word, and 1 as 1.0 or 1.00.
fn value(cell: &str) -> Result<Value> {
    match cell.to_lowercase().as_str() {
        "yes" => Ok(true.into()),
        "no" => Ok(false.into()),
        _ => cell.strip_suffix(".0").or(cell.strip_suffix(".00")).unwrap_or(cell).parse(),
    }
}

/// The line that a row starts on. The reader's own position is before any blank lines above it.
pub fn line(row: &StringRecord, text: &str) -> usize {
    let after = &text[start(row)..];
    let before = &text[..text.len() - after.trim_start_matches(['\r', '\n']).len()];
    before.matches('\n').count().max(before.matches('\r').count()) + 1
}

fn start(row: &StringRecord) -> usize {
    row.position().map_or(0, |position| position.byte() as usize)
}
