//! One shape to serve or to tune.

use std::sync::Arc;

use kernelyard::{Operation, Problem, Result, Value};

use crate::error::usage_error;

/// A problem, with the scalars to pass to its jobs. Any other scalars get generated values.
pub struct Shape {
    pub problem: Problem,
    pub scalars: Vec<(String, Value)>,
}

impl Shape {
    pub fn new(operation: &Arc<Operation>, values: &[(String, Value)]) -> Result<Self> {
        let problem = Problem::new(
            operation,
            values.iter().map(|(name, value)| (name.as_str(), value.clone())),
        )?;
        let scalars = operation.scalars().iter().filter_map(|arg| {
            let given = values.iter().find(|(name, _)| *name == arg.name).cloned();
            given.or(arg.default.clone().map(|default| (arg.name.clone(), default)))
        });
        Ok(Self { problem, scalars: scalars.collect() })
    }

    /// Parses a command line's `NAME=VALUE` pairs.
    pub fn parse(operation: &Arc<Operation>, values: &[(String, String)]) -> Result<Self> {
        let read = |(name, text): &(String, String)| {
            Ok((
                name.clone(),
                text.parse().map_err(|error| usage_error(format!("`{name}`: {error}")))?,
            ))
        };
        Self::new(operation, &values.iter().map(read).collect::<Result<Vec<_>>>()?)
    }
}
