//! What a signature adds to an identity. See [`fingerprint`](crate::kernel::fingerprint).

use super::{Access, Axis, Compare, Count, Data, Role, ScalarArg, TensorArg, Typed};
use crate::kernel::expression::Scope;
use crate::kernel::fingerprint::{Encode, Fingerprint, record, tuple, word};

pub(super) fn fingerprint(
    name: &str,
    scope: &Scope,
    tensors: &[TensorArg],
    scalars: &[ScalarArg],
) -> Fingerprint {
    let (tensors, scalars) = (Vec::from_iter(tensors), Vec::from_iter(scalars));
    Fingerprint::default().and(tuple("", &[&name, scope, &tensors, &scalars]))
}

impl Encode for TensorArg {
    fn encode(&self) -> String {
        let access = word(match self.access {
            Access::Read => "Read",
            Access::Write => "Write",
            Access::ReadWrite => "ReadWrite",
        });
        let range = self.range.as_ref().map(Vec::from_iter);
        let data = self.data.map(|data| match data {
            Data::Sorted => "sorted",
            Data::Distinct => "distinct",
            Data::Real => "real",
        });
        let mut fields: Vec<(_, &dyn Encode)> = vec![
            ("name", &self.name),
            ("access", &access),
            ("dtypes", &self.dtypes),
            ("typed", &self.typed),
            ("presence", &self.presence),
            ("axes", &self.axes),
            ("folds", &self.folds),
            ("transposed_if", &self.transposed_if),
            ("compare", &self.compare),
            ("range", &range),
        ];
        if let Some(data) = &data {
            fields.push(("data", data));
        }
        if let Some(format) = &self.format {
            fields.push(("format", &format.name));
        }
        record("TensorArg", &fields)
    }
}

impl Encode for ScalarArg {
    fn encode(&self) -> String {
        let role = word(match self.role {
            Role::Mode => "Mode",
            Role::Size => "Size",
            Role::Value => "Value",
        });
        record(
            "ScalarArg",
            &[
                ("name", &self.name),
                ("default", &self.default),
                ("typed", &self.typed),
                ("role", &role),
                ("range", &self.range.as_ref().map(Vec::from_iter)),
            ],
        )
    }
}

impl Encode for Typed {
    fn encode(&self) -> String {
        match self {
            Self::Fixed(layout) => tuple("Fixed", &[&**layout]).0,
            Self::Variable(slot) => tuple("Variable", &[slot]).0,
        }
    }
}

impl Encode for Axis {
    fn encode(&self) -> String {
        match self {
            Self::Dimension(slot) => tuple("Dimension", &[slot]).0,
            Self::Formula(formula) => tuple("Formula", &[formula]).0,
        }
    }
}

impl Encode for Compare {
    fn encode(&self) -> String {
        let count = self.count.as_ref().map(|count| match count {
            Count::Tensor(position) => tuple("Tensor", &[position]),
            Count::Formula(formula) => tuple("Formula", &[formula]),
        });
        record(
            "Compare",
            &[
                ("tolerance", &self.tolerance),
                ("scale", &self.scale),
                ("min_scale", &self.min_scale),
                ("count", &count),
                ("any_order", &self.any_order),
                ("outliers", &self.outliers),
            ],
        )
    }
}
