//! Random WGSL programs whose results WGSL defines exactly.
//!
//! Every float is a small whole number, every index is in bounds, and every loop is short. Each
//! thread hashes the values that it meets, and writes the hash with a random struct.

use fastrand::Rng;

pub const THREADS: usize = 8;

/// The words of `x` for each thread.
pub const INPUTS: usize = 8;

const SCALARS: [&str; 4] = ["u32", "i32", "f32", "bool"];

#[derive(Clone, PartialEq)]
enum Type {
    /// A vector, or a scalar if it has one component.
    Vector(&'static str, usize),
    /// Its columns and its rows.
    Matrix(usize, usize),
    Array(Box<Type>, usize),
    /// Its number and its members.
    Struct(usize, Vec<Type>),
}
use Type::{Array, Matrix, Struct, Vector};

const U32: Type = Vector("u32", 1);
const BOOL: Type = Vector("bool", 1);

impl std::fmt::Display for Type {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Vector(scalar, 1) => write!(formatter, "{scalar}"),
            Vector(scalar, size) => write!(formatter, "vec{size}<{scalar}>"),
            Matrix(columns, rows) => write!(formatter, "mat{columns}x{rows}<f32>"),
            Array(element, length) => write!(formatter, "array<{element}, {length}>"),
            Struct(number, _) => write!(formatter, "S{number}"),
        }
    }
}

impl Type {
    fn parts(&self) -> Vec<Type> {
        match self {
            Vector(_, 1) => Vec::new(),
            Vector(scalar, size) => vec![Vector(scalar, 1); *size],
            Matrix(columns, rows) => vec![Vector("f32", *rows); *columns],
            Array(element, length) => vec![(**element).clone(); *length],
            Struct(_, members) => members.clone(),
        }
    }

    fn part(&self, whole: &str, at: usize) -> String {
        if let Struct(..) = self { format!("{whole}.m{at}") } else { format!("{whole}[{at}]") }
    }

    /// Statements that add a value's scalars to the hash.
    fn hash(&self, value: &str) -> String {
        match self {
            Vector("f32", 1) => format!("note(u32(i32({value})));"),
            Vector(_, 1) => format!("note(u32({value}));"),
            _ => self
                .parts()
                .iter()
                .enumerate()
                .map(|(at, part)| part.hash(&self.part(value, at)))
                .collect(),
        }
    }
}

#[derive(Clone)]
struct Variable {
    name: String,
    ty: Type,
    is_mutable: bool,
}

/// It takes a value and a pointer.
#[derive(Clone)]
struct Function {
    value: Type,
    pointee: Type,
    result: Type,
}

struct Generator<'a> {
    random: &'a mut Rng,
    structs: Vec<Type>,
    functions: Vec<Function>,
    variables: Vec<Variable>,
    names: usize,
    /// What the current function returns, unless it is `main`.
    result: Option<Type>,
    /// How many more calls the current function may make. They multiply once they are inlined.
    calls: usize,
}

pub fn generate(random: &mut Rng) -> String {
    let (structs, functions, variables) = Default::default();
    Generator { random, structs, functions, variables, names: 0, result: None, calls: 0 }.program()
}

impl Generator<'_> {
    fn program(&mut self) -> String {
        let mut text = format!(
            "@group(0) @binding(0) var<storage, read> x: array<u32>;
            @group(0) @binding(1) var<storage, read_write> out: array<Record>;
            var<private> thread: u32;
            var<private> hash: u32;
            fn note(v: u32) {{ hash = (hash ^ v) * 16777619 + (hash >> 15); }}
            fn input(at: u32) -> u32 {{ return x[thread * {INPUTS} + at]; }}
            // naga would evaluate an operation on literals, and refuse one that overflows.
            fn literal(v: u32) -> u32 {{ return v; }}\n"
        );
        for number in 0..3 {
            let members =
                Vec::from_iter((0..self.random.usize(2..=3)).map(|_| self.ty(&SCALARS[..3], 1)));
            let fields = members.iter().enumerate().map(|(at, ty)| format!("m{at}: {ty}, "));
            text += &format!("struct S{number} {{ {}}}\n", String::from_iter(fields));
            self.structs.push(Struct(number, members));
        }
        let kept = self.structs[2].clone();
        text +=
            &format!("struct Record {{ hash: u32, kept: {kept} }}\nvar<private> kept: {kept};\n");
        self.variables.push(Variable { name: "kept".into(), ty: kept, is_mutable: true });
        for _ in 0..2 {
            text += &self.function();
        }
        (self.result, self.calls) = (None, 4);
        let mut body = String::new();
        for ty in Vec::from_iter(self.functions.iter().map(|it| it.pointee.clone())) {
            body += &self.declare("var", ty);
        }
        body += &format!(
            "kept = {};\n{}",
            self.expression(&self.structs[2].clone(), 2),
            self.block(8, 2, false)
        );
        text + &format!(
            "@compute @workgroup_size({THREADS}) fn main(@builtin(local_invocation_index) at: u32) {{
            thread = at; note(input(0));\n{body} out[at] = Record(hash, kept);\n}}"
        )
    }

    fn function(&mut self) -> String {
        let [value, pointee, result] = [(); 3].map(|()| self.ty(&SCALARS, 1));
        let result = if self.random.bool() { U32 } else { result };
        self.variables.push(Variable {
            name: "value".into(),
            ty: value.clone(),
            is_mutable: false,
        });
        self.variables.push(Variable {
            name: "(*pointer)".into(),
            ty: pointee.clone(),
            is_mutable: true,
        });
        (self.result, self.calls) = (Some(result.clone()), 1);
        let (number, body, last) =
            (self.functions.len(), self.block(2, 2, false), self.expression(&result, 2));
        let text = format!(
            "fn f{number}(value: {value}, pointer: ptr<function, {pointee}>) -> {result} {{\n{body}return {last};\n}}\n"
        );
        self.variables.truncate(1);
        self.functions.push(Function { value, pointee, result });
        text
    }

    fn pick<T: Clone>(&mut self, items: &[T]) -> T {
        items[self.random.usize(..items.len())].clone()
    }

    fn ty(&mut self, scalars: &[&'static str], depth: u32) -> Type {
        match self.random.u32(..10) {
            0 => Matrix(self.random.usize(2..=4), self.random.usize(2..=4)),
            1 | 2 if depth > 0 => Array(self.ty(scalars, 0).into(), self.random.usize(1..=3)),
            3 if depth > 0 && !self.structs.is_empty() => self.pick(&self.structs.clone()),
            4..=6 => Vector(self.pick(scalars), self.random.usize(2..=4)),
            _ => Vector(self.pick(scalars), 1),
        }
    }

    fn name(&mut self) -> String {
        self.names += 1;
        format!("v{}", self.names)
    }

    fn declare(&mut self, keyword: &str, ty: Type) -> String {
        let (name, is_mutable) = (self.name(), keyword == "var");
        let is_zero = is_mutable && self.random.u32(..4) == 0;
        let value = if is_zero { String::new() } else { format!(" = {}", self.expression(&ty, 2)) };
        let text = format!("{keyword} {name}: {ty}{value};\n");
        self.variables.push(Variable { name, ty, is_mutable });
        text
    }

    /// Some statements, and then the hashing of the variables that they declared.
    fn block(&mut self, statements: usize, depth: u32, is_in_loop: bool) -> String {
        let outer = self.variables.len();
        let text = String::from_iter((0..statements).map(|_| self.statement(depth, is_in_loop)));
        text + &String::from_iter(
            self.variables.drain(outer..).map(|it| it.ty.hash(&it.name) + "\n"),
        )
    }

    fn statement(&mut self, depth: u32, is_in_loop: bool) -> String {
        let inner = |this: &mut Self, is_in_loop| {
            let statements = this.random.usize(1..=2);
            this.block(statements, depth - 1, is_in_loop)
        };
        match self.random.u32(..if depth == 0 { 7 } else { 12 }) {
            0 | 1 => {
                let (keyword, ty) = (self.pick(&["var", "let"]), self.ty(&SCALARS, 1));
                self.declare(keyword, ty)
            }
            2 | 3 => {
                let mutable =
                    Vec::from_iter(self.variables.iter().filter(|it| it.is_mutable).cloned());
                let (variable, steps) = (self.pick(&mutable), self.random.u32(..4));
                let (place, ty) = self.descend(variable, 1, |_, taken| taken == steps);
                let is_integer = matches!(ty, Vector("u32" | "i32", _));
                let operator = if is_integer { self.pick(&["", "+", "*", "^", "/"]) } else { "" };
                format!("{place} {operator}= {};\n", self.expression(&ty, 2))
            }
            4 | 5 if is_in_loop => {
                format!(
                    "if {} {{ {}; }}\n",
                    self.expression(&BOOL, 2),
                    self.pick(&["break", "continue"])
                )
            }
            4 if self.result.is_some() => {
                let result = self.result.clone().unwrap();
                format!(
                    "if {} {{ return {}; }}\n",
                    self.expression(&BOOL, 2),
                    self.expression(&result, 1)
                )
            }
            4..=6 => {
                let number = self.random.usize(..self.functions.len().max(1));
                match self.call(number, 2) {
                    Some(call) => format!(
                        "{{ let r = {call}; {} }}\n",
                        self.functions[number].result.hash("r")
                    ),
                    None => format!("note({});\n", self.expression(&U32, 3)),
                }
            }
            7 | 8 => {
                let arms = (0..self.random.u32(1..=2)).map(|_| {
                    format!(
                        "if {} {{\n{}}} else ",
                        self.expression(&BOOL, 2),
                        inner(self, is_in_loop)
                    )
                });
                format!("{}{{\n{}}}\n", String::from_iter(arms), inner(self, is_in_loop))
            }
            9 => {
                let selector = self.expression(&Vector("i32", 1), 2);
                let mut labels = ["case 0", "case -1, 2", "case 1, default"];
                self.random.shuffle(&mut labels);
                let cases =
                    labels.map(|label| format!("{label}: {{\n{}}}\n", inner(self, is_in_loop)));
                format!("switch {selector} % 4 {{\n{}}}\n", cases.concat())
            }
            _ => {
                let (name, count) = (self.name(), self.expression(&U32, 1));
                self.variables.push(Variable { name: name.clone(), ty: U32, is_mutable: false });
                let (body, last) = (inner(self, true), self.expression(&U32, 1));
                self.variables.pop();
                if self.random.bool() {
                    return format!(
                        "for (var {name} = 0u; {name} < {count} % 4; {name}++) {{\n{body}}}\n"
                    );
                }
                let continuing = format!(
                    "continuing {{ note({last}); {name}++; break if {name} > {count} % 3; }}"
                );
                format!("var {name} = 0u;\nloop {{\n{body}{continuing}\n}}\n")
            }
        }
    }

    /// A part of a variable: the first that `is_wanted`, given its type and the steps taken, or else
    /// a scalar.
    fn descend(
        &mut self,
        variable: Variable,
        depth: u32,
        is_wanted: impl Fn(&Type, u32) -> bool,
    ) -> (String, Type) {
        let (mut place, mut ty, mut taken) = (variable.name, variable.ty, 0);
        while !is_wanted(&ty, taken) && !ty.parts().is_empty() {
            let (parts, at) = (ty.parts(), self.random.usize(..ty.parts().len()));
            place = if matches!(ty, Struct(..)) || depth == 0 || self.random.bool() {
                ty.part(&place, at)
            } else {
                format!("{place}[{} % {}]", self.expression(&U32, depth - 1), parts.len())
            };
            (ty, taken) = (parts[at].clone(), taken + 1);
        }
        (place, ty)
    }

    fn call(&mut self, number: usize, depth: u32) -> Option<String> {
        let Function { value, pointee, .. } = self.functions.get(number)?.clone();
        let fits = |it: &&Variable| it.is_mutable && it.ty == pointee && it.name != "kept";
        let pointer = self.variables.iter().rfind(fits)?.name.clone();
        self.calls = self.calls.checked_sub(1)?;
        Some(format!("f{number}({}, &{pointer})", self.expression(&value, depth)))
    }

    fn expression(&mut self, ty: &Type, depth: u32) -> String {
        if depth == 0 || self.random.u32(..5) == 0 {
            for _ in 0..3 {
                let variable = self.pick(&self.variables.clone());
                let (place, found) = self.descend(variable, depth.min(1), |part, _| part == ty);
                if found == *ty {
                    return place;
                }
            }
            return self.construct(ty, 0);
        }
        if let Some(number) = self.functions.iter().position(|it| it.result == *ty)
            && self.random.u32(..8) == 0
            && let Some(call) = self.call(number, depth - 1)
        {
            return call;
        }
        match *ty {
            Vector(scalar, size) if size == 1 || self.random.u32(..5) > 0 => {
                self.operation(scalar, size, depth - 1)
            }
            Matrix(columns, rows) if self.random.bool() => {
                format!("transpose({})", self.expression(&Matrix(rows, columns), depth - 1))
            }
            _ => self.construct(ty, depth - 1),
        }
    }

    fn construct(&mut self, ty: &Type, depth: u32) -> String {
        let Vector(scalar, 1) = *ty else {
            let parts =
                Vec::from_iter(ty.parts().iter().map(|part| self.expression(part, depth / 2)));
            return format!("{ty}({})", parts.join(", "));
        };
        let word = if self.random.u32(..3) == 0 {
            format!(
                "literal({})",
                self.pick(&[0, 1, 2, 31, 32, 77, 0x7fff_ffff, 0x8000_0000, u32::MAX])
            )
        } else {
            format!("input({})", self.random.usize(..INPUTS))
        };
        match scalar {
            "f32" => format!("f32(i32({word}) % 61)"),
            "bool" => format!("({word} % 2 == 1)"),
            _ => format!("{scalar}({word})"),
        }
    }

    /// Fills a random pattern. In one, `T` is an operand of the result's type. `U`, `I`, `F` and `B`
    /// are operands of its size, `u` and `b` are scalars, and `M`, `N` and `V` are factors.
    fn operation(&mut self, scalar: &'static str, size: usize, depth: u32) -> String {
        let (ty, other) = (Vector(scalar, size), self.random.usize(2..=4));
        let mut patterns = vec!["select($T, $T, $B)", "select($T, $T, $b)", "$W.$S"];
        patterns.extend(match scalar {
            "bool" => &[
                "$U < $U",
                "$I >= $I",
                "$F <= $F",
                "$I != $I",
                "!$T",
                "$T & $T",
                "$T | $T",
                "$R($U & $U)",
            ][..],
            "f32" => &[
                "$T + $T",
                "$T - $T",
                "$T * $T",
                "-$T",
                "min($T, $T)",
                "abs($T)",
                "sign($T)",
                "fma($T, $T, $T)",
                "floor($T * 0.25)",
                "round($T * 0.5)",
                "step($T, $T)",
                "$R($I % 99)",
                "$R($B)",
            ],
            _ => &[
                "$T + $T",
                "$T - $T",
                "$T * $T",
                "$T / $T",
                "$T % $T",
                "$T & $T",
                "$T | $T",
                "$T ^ $T",
                "~$T",
                "$T << $U",
                "$T >> $U",
                "min($T, $T)",
                "max($T, $T)",
                "abs($T)",
                "countOneBits($T)",
                "reverseBits($T)",
                "firstLeadingBit($T)",
                "firstTrailingBit($T)",
                "countLeadingZeros($T)",
                "extractBits($T, $u % 40, $u % 40)",
                "insertBits($T, $T, $u % 40, $u % 40)",
                "$R($U)",
                "bitcast<$R>($I)",
                "$R($F * 134217728)",
                "$R($B)",
            ],
        });
        patterns.extend(match (scalar, size) {
            ("bool", 1) => &["$T && $T", "$T || $T", "all($W)", "any($W)"][..],
            ("bool", _) => &[],
            (_, 1) => &["dot($W, $W)"],
            ("f32", _) => &["$M * $V", "$V * $N", "($M + $M) * $V", "$T * ($M * $N)"],
            _ => &["$T * $t", "$t % $T"],
        });
        let mut pieces = self.pick(&patterns).split('$');
        let mut text = pieces.next().unwrap().to_owned();
        for piece in pieces {
            let operand = |this: &mut Self, ty| format!("({})", this.expression(&ty, depth));
            text += &match &piece[..1] {
                "R" => ty.to_string(),
                "S" => (0..size).map(|_| self.pick(&["x", "y", "z", "w"][..other])).collect(),
                "T" => operand(self, ty.clone()),
                "t" => operand(self, Vector(scalar, 1)),
                "U" => operand(self, Vector("u32", size)),
                "I" => operand(self, Vector("i32", size)),
                "F" => operand(self, Vector("f32", size)),
                "B" => operand(self, Vector("bool", size)),
                "u" => operand(self, U32),
                "b" => operand(self, BOOL),
                "V" | "W" => operand(self, Vector(scalar, other)),
                "M" => operand(self, Matrix(other, size)),
                _ => operand(self, Matrix(size, other)),
            };
            text += &piece[1..];
        }
        match scalar {
            "f32" => format!("{ty}({}({text}) % 61)", Vector("i32", size)),
            _ => format!("({text})"),
        }
    }
}
