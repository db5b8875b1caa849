//! Testing a kernel before any job needs it: some of its variants against a reference, on ordinary
//! data of [`shapes`] that are awkward or large, and on hard data.

mod shapes;

use std::sync::Arc;

use fastrand::Rng;
use serde::Serialize;

use super::Runtime;
use super::wait::block_on;
use crate::error::{Error, ErrorKind, Result};
use crate::kernel::{ComputeKernel, DeviceInfo, Implementations, KernelDescriptor};
use crate::kernel::{Point, Problem};
use crate::message::{Brief, DeviceId, Runner};
use crate::proof::{Lab, Showing, Verdict};

/// Variants run, the default among them, and the most that are drawn to find those.
const VARIANTS: usize = 12;
const MOST_DRAWS: u64 = 256;

/// The first this many variants also meet large shapes, and hard data for this many problems.
const THOROUGH_VARIANTS: usize = 2;
const HARD_PROBLEMS: usize = 3;

/// A run may take this many seconds, even where `max_trial` is less.
const MIN_LIMIT: f64 = 1.0;

/// Rounds of shapes for all of them together, so that a kernel with few variants meets as many.
const FEWEST_ROUNDS: u64 = 5;

/// What [`Runtime::check`] found on one device.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct KernelCheck {
    /// The device's name.
    pub device: String,
    /// The variants that were run.
    pub variants: usize,
    /// The runs that were compared with a reference's.
    pub runs: usize,
    /// What was found odd in the variants that were run, though no fault.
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
        let all = self.core.index.get(kernel.operation().name())?;
        if !Arc::ptr_eq(&all.operation, kernel.operation()) {
            return Err(Error::call(format!(
                "{} is of another runtime, or of a signature that was replaced",
                kernel.template()
            )));
        }
        let mut checks = Vec::new();
        for (index, info) in self.devices().iter().enumerate() {
            if info.target == kernel.template().target() {
                checks.push(
                    Checker { runtime: self, all: &all, kernel, device: DeviceId(index), info }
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
    all: &'a Implementations,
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
enum Finding {
    /// In this many runs.
    Agreed(usize),
    /// It showed nothing, for this reason.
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
        let rounds = FEWEST_ROUNDS.div_ceil(self.kernel.template().variants()) as usize;
        let mut excuse = None;
        for point in self.points(&mut random) {
            let is_meant =
                |problem: &Problem| match self.kernel.template().at(point, problem, self.info) {
                    Err(error) if error.kind() == ErrorKind::Call => Err(error),
                    _ => Ok(()),
                };
            let problems = shapes::draw(self.kernel.operation(), rounds, &mut random, is_meant);
            let problems = problems.inspect_err(|why| _ = excuse.get_or_insert(why.to_string()));
            let (problems, runs_before) = (problems.unwrap_or_default(), check.runs);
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
            // Our own tests hold built-in kernels to larger shapes than these, and to f64.
            let goes_large = is_thorough && !self.kernel.template().is_built_in;
            for problem in families.iter().take(goes_large.into()) {
                let large = shapes::large(problem, |problem| is_meant(problem).is_ok());
                tests.extend(large.into_iter().map(|problem| (problem, Data::Ordinary)));
            }
            for (problem, data) in tests {
                match self.compare(point, &problem, data).await? {
                    Finding::Agreed(runs) => check.runs += runs,
                    Finding::Untested(why) => _ = excuse.insert(why),
                    // A software driver's limit, at which a job fails and gives no wrong result.
                    Finding::Wrong(why)
                        if data == Data::Ordinary && why.contains("max_loop_iterations") =>
                    {
                        let warning = "at a large shape, it loops past `max_loop_iterations`, so \
                            check it on a real GPU too";
                        if !check.warnings.iter().any(|it| it == warning) {
                            check.warnings.push(warning.into());
                        }
                        excuse = Some(why);
                    }
                    Finding::Wrong(why) => {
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
            if check.variants == VARIANTS {
                break;
            }
        }
        if check.runs == 0 {
            check.outcome = CheckOutcome::Skipped { why: excuse.unwrap_or_default() };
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
            ..=MOST_DRAWS => (0..len).collect(),
            _ => (0..MOST_DRAWS).map(|_| random.u64(..len)).collect(),
        };
        random.shuffle(&mut others);
        indexmap::IndexSet::<u64>::from_iter([0, len - 1].into_iter().chain(others))
            .into_iter()
            .map(Point)
    }

    /// Describes a failure at the smallest problem that it can be found on.
    async fn shrink(&self, point: Point, mut problem: Problem, mut why: String) -> Result<String> {
        'smaller: loop {
            for smaller in shapes::smaller_than(&problem) {
                if let Finding::Wrong(cause) = self.compare(point, &smaller, Data::Ordinary).await?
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

    async fn compare(&self, point: Point, problem: &Problem, data: Data) -> Result<Finding> {
        let runner = |(device, kernel)| Runner { device, kernel: Arc::new(kernel), seconds: None };
        let candidate = match self.kernel.template().at(point, problem, self.info) {
            Ok(candidate) => runner((self.device, candidate)),
            Err(error) if error.kind() == ErrorKind::Call => {
                return Ok(Finding::Untested(error.to_string()));
            }
            Err(error) => return Ok(Finding::Wrong(error.to_string())),
        };
        let Some(reference) = self.witness(point, problem).map(runner) else {
            return Ok(Finding::Untested(format!("no reference can run {problem}")));
        };
        let limit = self.runtime.core.context.settings.max_trial.as_secs_f64().max(MIN_LIMIT);
        let brief = Brief { reference, candidate, second: None, limit };
        let own = brief.clone();
        let test = move |mut lab: Lab| async move {
            lab.is_check = true;
            Ok(match data {
                Data::Hard => Finding::Agreed(lab.check_hard(&own).await?),
                Data::Ordinary => match lab.check_ordinary(&own).await? {
                    Showing::Agreed => Finding::Agreed(1),
                    Showing::Nothing(why) | Showing::Unfit(why) => Finding::Untested(why),
                },
            })
        };
        Ok(match self.runtime.conduct(&brief, test).await? {
            Ok(finding) => finding,
            Err(Verdict::Wrong(why) | Verdict::Failed(why)) => Finding::Wrong(why),
            Err(Verdict::Inconclusive(error)) if error.kind() == ErrorKind::Kernel => {
                Finding::Wrong(error.to_string())
            }
            Err(Verdict::Inconclusive(error)) => Finding::Untested(error.to_string()),
            Err(_) => Finding::Untested("the reference has taken its device down".into()),
        })
    }

    /// A candidate answers to the reference on its device, and a reference to the first of all.
    fn witness(&self, point: Point, problem: &Problem) -> Option<(DeviceId, ComputeKernel)> {
        let devices = || {
            self.runtime.devices().iter().enumerate().map(|(index, info)| (DeviceId(index), info))
        };
        let mut able =
            self.all.references.iter().map(KernelDescriptor::template).flat_map(|template| {
                let devices = devices().filter(|(_, info)| info.target == template.target());
                devices.filter_map(|(device, info)| {
                    Some((device, template.at(Point::DEFAULT, problem, info).ok()?))
                })
            });
        let is_reference = self.kernel.is_reference() && point == Point::DEFAULT;
        able.clone()
            .find(|&(device, _)| !is_reference && device == self.device)
            .or_else(|| able.next())
    }
}
