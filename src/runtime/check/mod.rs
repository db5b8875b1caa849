//! Tests a kernel before any job needs it. A sample of its variants is compared with a reference:
//! on ordinary data at awkward and large [`shapes`], and on hard data.

mod shapes;

use std::sync::Arc;

use fastrand::Rng;
use serde::Serialize;

use super::handle::Runtime;
use super::wait::block_on;
use crate::error::{Error, ErrorKind, Result};
use crate::kernel::{ComputeKernel, DeviceInfo, Implementations, KernelDescriptor};
use crate::kernel::{Point, Problem};
use crate::message::{ComparisonSpec, DeviceId, KernelOnDevice};
use crate::proof::{RoundOutcome, Verdict, Verifier};

/// The most variants that are run, including the default, and the most drawn to find them.
const MAX_VARIANTS: usize = 12;
const MAX_DRAWS: u64 = 256;

/// This many variants also run at large shapes, and on hard data for `HARD_PROBLEMS` problems.
const THOROUGH_VARIANTS: usize = 2;
const HARD_PROBLEMS: usize = 3;

/// A run may take this long even if `max_trial` is shorter.
const MIN_RUN_LIMIT_SECONDS: f64 = 1.0;

/// The fewest rounds of shapes over all variants. A kernel with few variants runs several rounds
/// with each.
const MIN_ROUNDS: u64 = 5;

/// What [`Runtime::check`] found on one device.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct KernelCheck {
    /// The device's name.
    pub device: String,
    /// How many variants were run.
    pub variants: usize,
    /// How many runs were compared with a reference.
    pub runs: usize,
    /// Warnings about those variants. They do not fail the check.
    pub warnings: Vec<String>,
    /// The verdict.
    pub outcome: CheckOutcome,
}

/// The verdict of a [`KernelCheck`].
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum CheckOutcome {
    /// Every run agreed. The kernel must still be proven before it serves.
    Passed,
    /// Nothing could be compared.
    #[non_exhaustive]
    Skipped {
        /// The reason.
        why: String,
    },
    /// A variant failed.
    #[non_exhaustive]
    Failed {
        /// Which variant, the smallest problem found to fail, and what went wrong.
        why: String,
    },
}

impl Runtime {
    /// Runs a sample of a kernel's variants against a reference, on each device of its target.
    ///
    /// It changes nothing that the runtime has learned.
    pub fn check(&self, kernel: &KernelDescriptor) -> Result<Vec<KernelCheck>> {
        block_on(self.check_async(kernel))
    }

    /// [`Self::check`], without blocking.
    pub async fn check_async(&self, kernel: &KernelDescriptor) -> Result<Vec<KernelCheck>> {
        self.refuse_while_recording("a kernel cannot be checked")?;
        let kernels = self.core.index.get(kernel.operation().name())?;
        if !Arc::ptr_eq(&kernels.operation, kernel.operation()) {
            return Err(Error::call(format!(
                "{} is of another runtime, or of a signature that was replaced",
                kernel.template()
            )));
        }
        let mut checks = Vec::new();
        for (index, info) in self.all_devices().iter().enumerate() {
            if kernel.template().is_for(info, self.all_devices()) {
                checks.push(
                    Checker {
                        runtime: self,
                        kernels: &kernels,
                        kernel,
                        device: DeviceId(index),
                        info,
                    }
                    .check()
                    .await?,
                );
            }
        }
        Ok(checks)
    }
}

struct Checker<'a> {
    runtime: &'a Runtime,
    kernels: &'a Implementations,
    kernel: &'a KernelDescriptor,
    device: DeviceId,
    info: &'a DeviceInfo,
}

#[derive(Clone, Copy, PartialEq)]
enum Data {
    Ordinary,
    Hard,
}

/// What one variant did with one problem.
enum Comparison {
    /// It agreed with the reference in this many runs.
    Agreed(usize),
    /// Nothing could be compared, for this reason.
    Untested(String),
    Wrong(String),
}

impl Checker<'_> {
    async fn check(&self) -> Result<KernelCheck> {
        let mut random = Rng::with_seed(self.runtime.core.context.settings.seed);
        let mut check = KernelCheck {
            device: self.info.name.clone(),
            variants: 0,
            runs: 0,
            warnings: Vec::new(),
            outcome: CheckOutcome::Passed,
        };
        let rounds = MIN_ROUNDS.div_ceil(self.kernel.template().variants()) as usize;
        let mut skip_reason = None;
        let mut rare = Vec::new();
        for point in self.points(&mut random) {
            let accepts =
                |problem: &Problem| match self.kernel.template().at(point, problem, self.info) {
                    Err(error) if error.kind() == ErrorKind::Call => Err(error),
                    _ => Ok(()),
                };
            let problems = shapes::draw(self.kernel.operation(), rounds, &mut random, accepts);
            let problems =
                problems.inspect_err(|why| _ = skip_reason.get_or_insert(why.to_string()));
            let problems = problems.unwrap_or_else(|_| {
                let accepts = |problem: &Problem| accepts(problem).is_ok();
                // That search is long, and other variants may take no problem at all.
                if point == Point(0) {
                    rare = shapes::rare(self.kernel.operation(), &mut random, accepts);
                }
                shapes::grown(&rare, &mut random, accepts)
            });
            let runs_before = check.runs;
            if let Some(problem) = problems.first() {
                let mut warnings = self.warnings(point, problem).await.unwrap_or_default();
                warnings.retain(|warning| !check.warnings.contains(warning));
                check.warnings.extend(warnings);
            }
            let mut tests = Vec::from_iter(problems.iter().map(|it| (it.clone(), Data::Ordinary)));
            let is_thorough = check.variants < THOROUGH_VARIANTS;
            let families = shapes::one_of_each_family(&problems);
            let hard = families.iter().take(if is_thorough { HARD_PROBLEMS } else { 1 });
            tests.extend(hard.map(|&problem| (problem.clone(), Data::Hard)));
            // Built-in kernels skip these: the test suite checks them at larger shapes, against
            // f64.
            let needs_large_shapes = is_thorough && !self.kernel.template().is_built_in;
            if needs_large_shapes && let Some(problem) = families.first() {
                let large = shapes::large(problem, |problem| accepts(problem).is_ok());
                tests.extend(large.into_iter().map(|problem| (problem, Data::Ordinary)));
            }
            if is_thorough {
                let views =
                    shapes::with_views(self.kernel.template(), &problems, &mut random, accepts);
                tests.extend(views.into_iter().map(|problem| (problem, Data::Ordinary)));
            }
            for (problem, data) in tests {
                match self.compare(point, &problem, data).await? {
                    Comparison::Agreed(runs) => check.runs += runs,
                    Comparison::Untested(why) => _ = skip_reason.insert(why),
                    // This is a limit of software drivers. A job that hits it fails, and returns no
                    // wrong result, so it is only a warning.
                    Comparison::Wrong(why)
                        if data == Data::Ordinary && why.contains("max_loop_iterations") =>
                    {
                        let warning = "at a large shape, it loops past `max_loop_iterations`, so \
                            check it on a real GPU too";
                        if !check.warnings.iter().any(|it| it == warning) {
                            check.warnings.push(warning.into());
                        }
                        skip_reason = Some(why);
                    }
                    Comparison::Wrong(why) => {
                        let why = match data {
                            Data::Ordinary => self.shrink(point, problem, why).await?,
                            Data::Hard => format!("{} fails {why}", self.variant(point)),
                        };
                        let outcome = CheckOutcome::Failed { why };
                        return Ok(KernelCheck {
                            variants: check.variants + 1,
                            runs: check.runs + 1,
                            outcome,
                            ..check
                        });
                    }
                }
            }
            check.variants += usize::from(check.runs > runs_before);
            if check.variants == MAX_VARIANTS {
                break;
            }
        }
        if check.runs == 0 {
            check.outcome = CheckOutcome::Skipped { why: skip_reason.unwrap_or_default() };
        }
        Ok(check)
    }

    async fn warnings(&self, point: Point, problem: &Problem) -> Result<Vec<String>> {
        let kernel = self.kernel.template().at(point, problem, self.info)?;
        Ok(self.runtime.compile_async(&kernel, &self.info.name).await?.warnings)
    }

    /// The default, the variant with the last value of every parameter, and then others at random.
    fn points(&self, random: &mut Rng) -> impl Iterator<Item = Point> + use<> {
        let len = self.kernel.template().variants();
        let mut others: Vec<u64> = match len {
            ..=MAX_DRAWS => (0..len).collect(),
            _ => (0..MAX_DRAWS).map(|_| random.u64(..len)).collect(),
        };
        random.shuffle(&mut others);
        indexmap::IndexSet::<u64>::from_iter([0, len - 1].into_iter().chain(others))
            .into_iter()
            .map(Point)
    }

    /// Shrinks a failing problem as far as it still fails, and describes that failure.
    async fn shrink(&self, point: Point, mut problem: Problem, mut why: String) -> Result<String> {
        'smaller: loop {
            for smaller in shapes::smaller_than(&problem) {
                if let Comparison::Wrong(cause) =
                    self.compare(point, &smaller, Data::Ordinary).await?
                {
                    (problem, why) = (smaller, cause);
                    continue 'smaller;
                }
            }
            let cause = why.strip_prefix(&format!("on seeded data for {problem}, "));
            return Ok(format!(
                "{} fails on {problem}: {}",
                self.variant(point),
                cause.unwrap_or(&why)
            ));
        }
    }

    /// The kernel's name, and a variant's parameters.
    fn variant(&self, point: Point) -> String {
        let values = self.kernel.template().space.values(point);
        let values = values.map(|(name, value)| format!(" {name}={value}"));
        format!("{}{}", self.kernel.name(), String::from_iter(values))
    }

    async fn compare(&self, point: Point, problem: &Problem, data: Data) -> Result<Comparison> {
        let runner =
            |(device, kernel)| KernelOnDevice { device, kernel: Arc::new(kernel), seconds: None };
        let candidate = match self.kernel.template().at(point, problem, self.info) {
            Ok(candidate) => runner((self.device, candidate)),
            Err(error) if error.kind() == ErrorKind::Call => {
                return Ok(Comparison::Untested(error.to_string()));
            }
            Err(error) => return Ok(Comparison::Wrong(error.to_string())),
        };
        // The reference gets contiguous tensors, so that its own use of strides is tested too.
        let contiguous = problem.clone().without_views();
        let Some(reference) = self.reference_for(point, &contiguous).map(runner) else {
            return Ok(Comparison::Untested(format!("no reference can run {problem}")));
        };
        let limit =
            self.runtime.core.context.settings.max_trial.as_secs_f64().max(MIN_RUN_LIMIT_SECONDS);
        let is_with_itself = Arc::ptr_eq(reference.kernel.template(), candidate.kernel.template());
        let comparison = ComparisonSpec { reference, candidate, second: None, limit };
        let owned = comparison.clone();
        let test = move |mut verifier: Verifier| async move {
            verifier.is_check = true;
            Ok(match data {
                Data::Hard => Comparison::Agreed(verifier.check_hard(&owned).await?),
                Data::Ordinary => match verifier.check_ordinary(&owned).await? {
                    RoundOutcome::Agreed => Comparison::Agreed(1),
                    RoundOutcome::Uninformative(why) | RoundOutcome::Unsupported(why) => {
                        Comparison::Untested(why)
                    }
                },
            })
        };
        Ok(match self.runtime.run_comparison(&comparison, test).await? {
            Ok(finding) => finding,
            Err(Verdict::Wrong(why)) if is_with_itself && !why.contains("unwritten") => {
                Comparison::Wrong(why + &scatter_advice(problem).unwrap_or_default())
            }
            Err(Verdict::Wrong(why) | Verdict::Failed(why)) => Comparison::Wrong(why),
            Err(Verdict::Inconclusive(error)) if error.kind() == ErrorKind::Kernel => {
                Comparison::Wrong(error.to_string())
            }
            Err(Verdict::Inconclusive(error)) => Comparison::Untested(error.to_string()),
            Err(_) => Comparison::Untested("the reference has taken its device down".into()),
        })
    }

    /// Picks the reference to compare with. A candidate prefers one on its own device. A reference
    /// gets the first that can run the problem.
    fn reference_for(&self, point: Point, problem: &Problem) -> Option<(DeviceId, ComputeKernel)> {
        let all = self.runtime.all_devices();
        let mut runnable =
            self.kernels.references.iter().map(KernelDescriptor::template).flat_map(|template| {
                let devices = all.iter().enumerate().map(|(index, info)| (DeviceId(index), info));
                let devices = devices.filter(|&(device, info)| {
                    template.is_for(info, all)
                        || (device == self.device && info.accepts(template.code_kind()))
                });
                devices.filter_map(|(device, info)| {
                    Some((device, template.at(Point::DEFAULT, problem, info).ok()?))
                })
            });
        let is_reference = self.kernel.is_reference() && point == Point::DEFAULT;
        if !is_reference
            && let Some(local) = runnable.clone().find(|&(device, _)| device == self.device)
        {
            return Some(local);
        }
        runnable.next()
    }
}

/// What to add if a reference has disagreed with itself, and may be a scatter.
fn scatter_advice(problem: &Problem) -> Option<String> {
    let indices = problem.operation().tensors().iter().find(|arg| arg.may_repeat())?;
    Some(format!(
        ". The reference disagrees with itself, as a scatter does whose indices repeat. \
         If it is one, give `{}` `data = \"distinct\"`",
        indices.name
    ))
}
