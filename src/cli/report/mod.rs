//! `kernelyard report`.

use std::io::Write;
use std::path::PathBuf;

use clap::Args;
use kernelyard::{Result, Runtime};
use serde_json::json;

use crate::error::file_error;
use crate::{output, profile};

const PAGE: &str = include_str!("page.html");
const STYLE: &str = include_str!("page.css");
const SCRIPT: &str = include_str!("page.js");

#[derive(Args)]
pub struct Report {
    /// A profile [default: the one in use]
    file: Option<PathBuf>,
    /// The page to write
    #[arg(long, value_name = "FILE.html")]
    out: PathBuf,
}

impl Report {
    pub fn execute(&self, runtime: &Runtime, json: bool) -> Result<()> {
        profile::refuse_overwrite(self.file.as_deref(), runtime, &self.out)?;
        let profile = profile::open(self.file.as_deref(), runtime)?;
        let entries = profile.entries();
        let data = json!({ "entries": entries, "quarantines": profile.quarantines() });
        // Escaping `<` stops a name from closing the script element. The data is inserted last, so
        // that a name cannot be mistaken for a placeholder.
        let data = data.to_string().replace('<', "\\u003c");
        let page = PAGE
            .replace("/*STYLE*/", STYLE)
            .replace("/*SCRIPT*/", SCRIPT)
            .replace("/*DATA*/", &data);
        let write = || {
            let mut file = crate::replace::open(&self.out)?;
            file.write_all(page.as_bytes())?;
            file.commit()
        };
        write().map_err(|error| file_error(&self.out, error))?;
        if json {
            output::print_json(&json!({ "path": self.out, "entries": entries.len() }))
        } else {
            output::print(&format!("Wrote {}. Entries: {}.", self.out.display(), entries.len()))
        }
    }
}
