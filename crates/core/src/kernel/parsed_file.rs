//! A parsed kernel file with its sources loaded, ready to be registered.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::fmt::Display;
use std::sync::Arc;

use toml::Spanned;

use super::function::Function;
use super::schema::{FileTable, OperationKey};
use super::source::{Source, Structs};
use super::template::FileContext;
use super::{Implementations, Operation, Value};
use crate::document::Document;
use crate::error::{Error, Result};

pub struct ParsedFile {
    pub(super) table: FileTable,
    pub(super) context: FileContext,
}

impl ParsedFile {
    /// `table` is the parsed content of `file`. `load` reads one source: it gets the kernel file,
    /// the source's path, and whether that source may be a template.
    pub fn new(
        file: Document,
        table: FileTable,
        functions: HashMap<String, Function>,
        parameters: HashMap<String, Value>,
        is_built_in: bool,
        mut load: impl FnMut(&Document, &Spanned<String>, bool) -> Result<Arc<dyn Source>>,
    ) -> Result<Self> {
        if let OperationKey::New(operation) = table.operation.get_ref()
            && let Some(arg) =
                operation.args.iter().find(|arg| arg.limits.is_some() && !is_built_in)
        {
            return Err(
                file.error(arg.name.span(), "`limits` is for built-in operations; use `range`")
            );
        }
        let extends = matches!(table.operation.get_ref(), OperationKey::Existing(_));
        let (mut sources, mut in_order) = (HashMap::new(), Vec::new());
        for (path, may_be_template) in table.sources() {
            if let Entry::Vacant(place) = sources.entry((path.to_string(), may_be_template)) {
                let source = load(&file, path, may_be_template)?;
                in_order.push(source.clone());
                place.insert(source);
            }
        }
        let parsed = Self {
            table,
            context: FileContext {
                file,
                sources,
                structs: Structs(in_order),
                functions,
                operations: HashMap::new(),
                parameters,
                extends,
                is_built_in,
            },
        };

        let mut seen = HashSet::new();
        let repeated = parsed.kernel_names().position(|name| name.is_empty() || !seen.insert(name));
        match repeated {
            Some(position) => {
                Err(parsed.kernel_error(position, "each kernel needs a name of its own"))
            }
            None => Ok(parsed),
        }
    }

    /// Supplies the operations that its kernels' `jobs` name.
    pub fn with_operations(mut self, operations: HashMap<String, Arc<Implementations>>) -> Self {
        self.context.operations = operations;
        self
    }

    /// Its TOML, as it is written.
    pub fn table(&self) -> &FileTable {
        &self.table
    }

    pub fn name(&self) -> &str {
        &self.context.file.name
    }

    pub fn operation_name(&self) -> &str {
        match self.table.operation.get_ref() {
            OperationKey::Existing(name) => name,
            OperationKey::New(table) => table.name.get_ref(),
        }
    }

    /// Whether it has an `[operation]` table. If not, it adds kernels to an existing operation.
    pub fn defines_operation(&self) -> bool {
        !self.context.extends
    }

    pub fn operation(&self) -> Result<Option<Operation>> {
        /// It marks the operations that the runtime itself submits, which nothing may shadow.
        const RESERVED: &str = "kernelyard.";

        let FileContext { structs, file, is_built_in, .. } = &self.context;
        match self.table.operation.get_ref() {
            OperationKey::Existing(_) => Ok(None),
            OperationKey::New(table)
                if table.name.get_ref().starts_with(RESERVED) && !is_built_in =>
            {
                let why = format!("names that start with `{RESERVED}` are the runtime's own");
                Err(file.error(table.name.span(), why))
            }
            OperationKey::New(table) => {
                let mut operation = Operation::parse(table, structs, file)?;
                operation.is_elementwise = !self.table.elementwise.is_empty();
                operation.is_group = self.table.kernel.iter().any(|it| !it.jobs.is_empty());
                Ok(Some(operation))
            }
        }
    }

    pub fn kernel_names(&self) -> impl Iterator<Item = &str> {
        self.table.kernel.iter().map(|kernel| kernel.name.get_ref().as_str())
    }

    pub fn fixed_parameters(&self) -> impl Iterator<Item = &str> {
        self.table.kernel.iter().flat_map(|kernel| kernel.params.keys()).map(String::as_str)
    }

    /// An error at the line that names the operation.
    pub fn error(&self, message: impl Display) -> Error {
        let span = match self.table.operation.get_ref() {
            OperationKey::Existing(_) => self.table.operation.span(),
            OperationKey::New(table) => table.name.span(),
        };
        self.context.file.error(span, message)
    }

    /// An error at the line that names one of its kernels.
    pub fn kernel_error(&self, position: usize, message: impl Display) -> Error {
        let name = &self.table.kernel[position].name;
        self.context.file.error(name.span(), format!("`{name}`: {message}"))
    }
}
