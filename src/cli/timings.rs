//! A table of recorded times, as a tuner or a spreadsheet saves it.

use std::collections::HashMap;
use std::path::Path;

use csv::StringRecord;
use indexmap::IndexSet;
use kernelyard::Result;
use kernelyard::replay::Row;

use crate::error::file_error;
use crate::files::read_text;
use crate::table::{cell, has_thousands, line, split};

/// What programs and people write where there is no time.
const NO_TIME: [&str; 10] = ["", "-", "nan", "na", "n/a", "#n/a", "null", "none", "inf", "failed"];

/// Words in a parameter column are encoded as numbers, counting down from this. It is irrational so
/// that they cannot collide with real values.
const FIRST_WORD: f64 = -std::f64::consts::SQRT_2;

pub struct Timings {
    /// The title of each column of times.
    pub kernels: Vec<String>,
    pub rows: Vec<Row>,
    /// The titles of the other columns, and each row's cells in them.
    pub labels: Vec<Vec<(String, String)>>,
}

impl Timings {
    /// Makes this table's values comparable with those of `main`, and warns of what does not fit.
    /// Returns each parameter's position in `main`, or a position beyond those if it has none.
    pub fn align_with(&mut self, main: &Self, path: &Path) -> Result<Vec<usize>> {
        let (titles, main_titles) = (self.titles(), main.titles());
        let mut axes = Vec::new();
        for (column, title) in titles.iter().enumerate() {
            let is_match =
                |axis: &usize| plain(&main_titles[*axis]) == plain(title) && !axes.contains(axis);
            let axis = (0..main_titles.len()).find(is_match);
            axes.push(axis.unwrap_or(main_titles.len() + column));
        }
        let (shared, extra): (Vec<_>, Vec<_>) =
            (0..axes.len()).partition(|&column| axes[column] < main_titles.len());
        if shared.is_empty() {
            let [own, main] = [titles, main_titles].map(|titles| titles.join("`, `"));
            let why = format!(
                "it has the parameters `{own}` and the replayed table has `{main}`, so it is no history of the same kernel"
            );
            return Err(file_error(path, why));
        }
        let path = path.display();
        for title in extra.into_iter().map(|column| &titles[column]) {
            tracing::warn!("{path}: the replayed table has no `{title}`, so it is ignored");
        }
        for (_, title) in main_titles.iter().enumerate().filter(|(axis, _)| !axes.contains(axis)) {
            tracing::warn!("{path}: it has no `{title}`, so that is taken to be the default");
        }

        let mut fits = vec![true; self.rows.len()];
        for column in shared {
            let axis = axes[column];
            let known: HashMap<_, _> = (0..main.rows.len())
                .map(|row| (main.key(row, axis), main.rows[row].values[axis]))
                .collect();
            for (row, fits) in fits.iter_mut().enumerate() {
                let found = known.get(&self.key(row, column));
                let value = &mut self.rows[row].values[column];
                *fits &= found.is_some();
                // Each table numbers its own words. One that `main` lacks must match none of those.
                match found {
                    Some(&same) => *value = same,
                    None if is_word(*value) => *value -= 0.5,
                    None => {}
                }
            }
        }
        let misfits = fits.iter().filter(|&&fits| !fits).count();
        if 2 * misfits > fits.len() {
            tracing::warn!(
                "{path}: {misfits} of its {} rows have a value that the replayed table lacks, and are of no use",
                fits.len()
            );
        }
        Ok(axes)
    }

    fn titles(&self) -> Vec<String> {
        self.labels.iter().take(1).flatten().map(|(title, _)| title.clone()).collect()
    }

    /// The same text for the same value, however a table writes it.
    fn key(&self, row: usize, column: usize) -> String {
        let value = self.rows[row].values[column];
        if is_word(value) { self.labels[row][column].1.to_lowercase() } else { value.to_string() }
    }
}

fn is_word(value: f64) -> bool {
    value == FIRST_WORD - (FIRST_WORD - value).round().abs()
}

pub fn read(path: &Path) -> Result<Timings> {
    let text = read_text(path)?;
    let is_header = |row: &StringRecord| row.len() > 1 && row.iter().any(is_time);
    let (header, records) = split(&text, is_header)
        .ok_or_else(|| file_error(path, "no row is a header with a column such as `time_ms`"))?;
    let columns = |wanted: &dyn Fn(&str) -> bool| {
        Vec::from_iter((0..header.len()).filter(|&index| wanted(&header[index])))
    };
    let is_deviation = |title: &str| plain(title) == "stddev_ms";
    let (times, deviation) =
        (columns(&|title| is_time(title) && !is_deviation(title)), columns(&is_deviation).pop());
    // A column with no title is a spreadsheet's margin, or a data frame's index.
    let others = columns(&|title| {
        !is_time(title) && !title.is_empty() && !plain(title).starts_with("unnamed")
    });
    if records.is_empty() || times.is_empty() || others.is_empty() {
        return Err(file_error(
            path,
            "the table needs rows, a column of times, and one of parameters or dimensions",
        ));
    }
    let all = || {
        records
            .iter()
            .flat_map(|record| times.iter().chain(&deviation).map(|&index| cell(record, index)))
    };
    let mark = DecimalMark::of(all());
    for &index in &others {
        let is_word = |record: &&StringRecord| mark.number(cell(record, index)).is_none();
        if !is_word(&&records[0])
            && let Some(word) = records.iter().find(is_word)
        {
            let (line, title, word) = (line(word, &text), &header[index], cell(word, index));
            tracing::warn!(
                "line {line}: `{title}` has numbers, but `{word}` is taken as a value too"
            );
        }
    }
    let mut words = IndexSet::new();
    let mut row = |record: &StringRecord| -> Result<Row, String> {
        if record.iter().skip(header.len()).any(|cell| !cell.is_empty()) {
            return Err(format!(
                "it has {} cells, and the header has {}",
                record.len(),
                header.len()
            ));
        }
        let time = |index: usize| match cell(record, index) {
            none if NO_TIME.contains(&&*none.to_lowercase()) => Ok(None),
            text if has_thousands(text) && !text.contains(mark.0) => Err(format!(
                "`{}` is {text}, which can be read two ways; write it with a decimal point alone",
                &header[index]
            )),
            text => mark
                .number(text)
                .filter(|time| *time >= 0.0)
                .map(Some)
                .ok_or_else(|| format!("`{}` is `{text}`, which is no time", &header[index])),
        };
        let mut value = |index: usize| match cell(record, index) {
            "" => Err(format!("`{}` is empty", &header[index])),
            text => Ok(mark.number(text).unwrap_or_else(|| {
                FIRST_WORD - words.insert_full((index, text.to_lowercase())).0 as f64
            })),
        };
        Ok(Row {
            values: others.iter().map(|&index| value(index)).collect::<Result<_, _>>()?,
            milliseconds: times
                .iter()
                .map(|&index| Ok(time(index)?.filter(|&time| time > 0.0)))
                .collect::<Result<_, String>>()?,
            deviation: deviation.map(time).transpose()?.flatten().unwrap_or(0.0),
        })
    };
    let located = |record: &StringRecord, why| {
        file_error(path, format!("line {}: {why}", line(record, &text)))
    };
    let label = |record: &StringRecord| {
        others.iter().map(|&index| (header[index].into(), cell(record, index).into())).collect()
    };
    Ok(Timings {
        kernels: times.iter().map(|&index| header[index].into()).collect(),
        rows: records
            .iter()
            .map(|record| row(record).map_err(|why| located(record, why)))
            .collect::<Result<_>>()?,
        labels: records.iter().map(label).collect(),
    })
}

/// A title in lower case, with `Time (ms)` as `time_ms`.
fn plain(title: &str) -> String {
    Vec::from_iter(
        title
            .to_lowercase()
            .split([' ', '-', '_', '(', ')', '[', ']'])
            .filter(|word| !word.is_empty()),
    )
    .join("_")
}

fn is_time(title: &str) -> bool {
    plain(title).ends_with("_ms") && !title.contains([',', ';', '\t', '|'])
}

#[derive(Clone, Copy)]
struct DecimalMark(char);

impl DecimalMark {
    /// The mark is a comma if some time ends in a comma and digits that cannot be a group of
    /// thousands.
    fn of<'a>(mut times: impl Iterator<Item = &'a str>) -> Self {
        let has_decimal_comma = |text: &str| {
            text.rfind(',') > text.rfind('.')
                && (!has_thousands(text) || text.starts_with("0,") || text.contains('.'))
        };
        Self(if times.any(has_decimal_comma) { ',' } else { '.' })
    }

    fn number(self, text: &str) -> Option<f64> {
        let is_grouping =
            |c: char| c != self.0 && matches!(c, ',' | '.' | '\'' | ' ' | '\u{a0}' | '\u{202f}');
        let mut groups = text.split(self.0).next()?.split(is_grouping).skip(1);
        let digits = text.replace(is_grouping, "").replace(self.0, ".");
        digits
            .parse()
            .ok()
            .filter(|number: &f64| number.is_finite() && groups.all(|group| group.len() == 3))
    }
}
