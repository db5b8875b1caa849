//! The `kernelyard` command, built on the library's public API alone.

mod arguments;
mod call;
mod check;
mod demo;
mod devices;
mod error;
mod explain;
mod files;
#[cfg(test)]
mod fuzz;
mod init;
mod interrupt;
mod kernels;
mod npy;
mod output;
mod profile;
#[path = "../files/replace.rs"]
mod replace;
mod replay;
mod report;
mod run;
mod serve;
mod shape;
mod spot_check;
mod table;
mod timings;
mod tune;
mod workload;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use clap::{Args, CommandFactory, Parser, Subcommand};
use kernelyard::{Constraints, Error, ErrorKind, Mode, Result, Runtime, RuntimeBuilder, Verify};

use arguments::{assignment, pin};
use error::{file_error, usage_error};
use files::is_same_file;

/// How long `tune` waits for its runtime to shut down.
const TUNE_SHUTDOWN_TIMEOUT: Duration = Duration::from_millis(1500);

/// Serves compute jobs on CPUs and GPUs, and learns the fastest kernel while it does.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    settings: Settings,
}

#[derive(Subcommand)]
enum Command {
    /// Serve a workload, and show what is learned
    Run(run::Run),
    /// Run an operation on .npy files
    Call(call::Call),
    /// Learn a shape or a workload ahead of time, with no budget
    Tune(tune::Tune),
    /// Show the choice for a shape, its reason and the alternatives
    Explain(explain::Explain),
    /// Write a kernel file for a shader of WGSL or GLSL
    Init(init::Init),
    /// Validate kernel files, and run their kernels against the reference
    Check(check::Check),
    /// List the registered kernels
    Kernels(kernels::Kernels),
    /// Show, merge or prune what has been learned
    #[command(subcommand)]
    Profile(profile::Command),
    /// Draw what has been learned, as one HTML file
    Report(report::Report),
    /// Run the selector on a table of recorded times
    #[command(subcommand)]
    Replay(replay::Replay),
    /// List the devices
    Devices,
    /// Print a script that completes this command in a shell
    Completions { shell: clap_complete::Shell },
}

#[derive(Args)]
#[command(next_help_heading = "Options of every command")]
struct Settings {
    /// Settings in TOML, which these flags override
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
    /// A kernel file to register, or a folder of them (repeatable)
    #[arg(long, global = true, value_name = "PATH")]
    kernels: Vec<PathBuf>,
    /// The value of a fixed parameter, in every kernel that has it (repeatable)
    #[arg(long, global = true, value_name = "NAME=VALUE", value_parser = assignment)]
    param: Vec<(String, String)>,
    /// Take in each saved edit of those kernel files while serving
    #[arg(long, global = true)]
    watch: bool,
    /// Use only this device: cpu, gpu, or a name from `devices` (repeatable)
    #[arg(long, global = true, value_name = "NAME")]
    device: Vec<String>,
    /// The bytes that each GPU may hold
    #[arg(long, global = true, value_name = "BYTES")]
    memory_limit: Option<u64>,
    /// The file that keeps what is learned [default: in the user's cache folder]
    #[arg(long, global = true, value_name = "PATH")]
    profile: Option<PathBuf>,
    /// Start knowing nothing, and save nothing
    #[arg(long, global = true, conflicts_with = "profile")]
    no_profile: bool,
    /// Run no trials, and serve with what the profile has
    #[arg(long, global = true)]
    frozen: bool,
    /// Prove each exact shape by itself
    #[arg(long, global = true)]
    strict: bool,
    /// Serve an operation with one variant, as in "matmul/tiled BM=64" (repeatable)
    #[arg(long, global = true, value_name = "VARIANT", value_parser = pin)]
    pin: Vec<(String, Constraints)>,
    /// Serve Prometheus metrics on HOST:PORT, or on a port of loopback
    #[arg(long, global = true, value_name = "ADDRESS")]
    metrics: Option<String>,
    /// Write a timeline of the devices' work, which Perfetto opens
    #[arg(long, global = true, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Print the result as JSON
    #[arg(long, global = true)]
    json: bool,
}

impl Settings {
    fn start(&self) -> Result<Runtime> {
        let mut builder = match &self.config {
            Some(path) => RuntimeBuilder::from_config(path)?,
            None => Runtime::builder(),
        };
        builder = self.kernels.iter().fold(builder, RuntimeBuilder::kernel_path);
        if let Some(path) = &self.profile {
            builder = builder.profile(path);
        }
        if let Some(bytes) = self.memory_limit {
            builder = builder.memory_limit(bytes);
        }
        if let Some(address) = &self.metrics {
            builder = builder.metrics(address);
        }
        for (name, text) in &self.param {
            builder = builder.parameter(name, text.as_str());
        }
        builder =
            self.pin.iter().map(|(_, pin)| pin.clone()).fold(builder, RuntimeBuilder::constrain);
        if self.frozen {
            builder = builder.mode(Mode::Frozen);
        }
        if self.strict {
            builder = builder.verify(Verify::Strict);
        }
        if self.watch {
            builder = builder.watch(true);
        }
        if !self.device.is_empty() {
            builder = builder.devices(&self.device);
        }
        if self.no_profile {
            builder = builder.without_profile();
        }
        let runtime = builder.build()?;
        self.pin.iter().try_for_each(|(operation, _)| runtime.operation(operation).map(drop))?;
        Ok(runtime)
    }
}

fn main() -> ExitCode {
    // Mesa's layer that orders GPUs for a display complains on stderr where there is no display.
    // SAFETY: no other thread exists yet to read the environment.
    unsafe { std::env::set_var("NODEVICE_SELECT", "1") };
    let cli = Cli::parse_from(command_first(std::env::args_os()));
    // With --watch, the log says whether each edit was loaded.
    let level = if cli.settings.watch { tracing::Level::INFO } else { tracing::Level::WARN };
    let log = tracing_subscriber::fmt().with_writer(std::io::stderr).with_max_level(level);
    log.log_internal_errors(false).without_time().with_target(false).with_ansi(false).init();

    let mut runtime = None;
    let code = execute(&cli, &mut runtime).map_or_else(
        |error| {
            output::note(&format!("error: {error}"));
            if error.kind() == ErrorKind::Call { 2 } else { 1 }
        },
        |()| 0,
    );
    // `tune` has already saved the profile, so it need not wait for compiles that are still
    // running.
    if let Command::Tune(_) = cli.command {
        std::thread::spawn(move || {
            std::thread::sleep(TUNE_SHUTDOWN_TIMEOUT);
            signal_hook::low_level::exit(code.into());
        });
    }
    drop(runtime);
    ExitCode::from(code)
}

/// Moves the subcommand's name in front of all flags. If a repeatable flag stood on both sides of
/// the name, clap would keep only the later values.
fn command_first(args: impl Iterator<Item = std::ffi::OsString>) -> Vec<std::ffi::OsString> {
    const SWITCHES: [&str; 5] = ["--json", "--no-profile", "--watch", "--frozen", "--strict"];

    let mut args: Vec<_> = args.collect();
    let mut position = 1;
    while let Some(arg) = args.get(position).map(|arg| arg.to_string_lossy()) {
        if Command::has_subcommand(&arg) {
            args[1..=position].rotate_right(1);
            break;
        }
        position += if arg.contains('=') || SWITCHES.contains(&&*arg) { 1 } else { 2 };
    }
    args
}

/// Leaves the runtime in `runtime`, so that the caller decides when to shut it down.
fn execute(cli: &Cli, runtime: &mut Option<Runtime>) -> Result<()> {
    let json = cli.settings.json;
    match &cli.command {
        Command::Replay(replay) => return replay.execute(json),
        Command::Init(init) => return init.execute(json),
        Command::Completions { shell } => return completions(*shell),
        _ => {}
    }
    let runtime = &*runtime.insert(cli.settings.start()?);
    interrupt::install_handlers();
    let trace = cli.settings.trace.as_deref();
    if let Some(path) = trace {
        profile::refuse_overwrite(None, runtime, path)?;
        refuse_if_named_twice(path)?;
        // A path that cannot be written should fail before the work, not after it.
        replace::open(path).map_err(|error| file_error(path, error))?;
        runtime.start_trace();
    }
    let outcome = match &cli.command {
        Command::Run(run) => run.execute(runtime, json),
        Command::Call(call) => call.execute(runtime, json),
        Command::Explain(explain) => explain.execute(runtime, json),
        Command::Check(check) => check.execute(runtime, json),
        Command::Kernels(kernels) => kernels.execute(runtime, json),
        Command::Tune(tune) => tune.execute(runtime, json),
        Command::Profile(command) => command.execute(runtime, json),
        Command::Report(report) => report.execute(runtime, json),
        Command::Replay(_) | Command::Init(_) | Command::Completions { .. } => Ok(()),
        Command::Devices => devices::execute(runtime, json),
    };
    outcome.and(trace.map_or(Ok(()), |path| runtime.finish_trace(path)))?;
    // The log already has the evidence. The exit status warns a script that results may be wrong.
    if let Some(served) = runtime.quarantines().into_iter().find(|quarantine| quarantine.jobs > 0) {
        return Err(Error::new(
            ErrorKind::Kernel,
            format!("{} served {} jobs before it was found wrong", served.candidate, served.jobs),
        ));
    }
    interrupt::check()
}

/// A trace is written last, so it would overwrite an input or another output of the same name.
fn refuse_if_named_twice(trace: &Path) -> Result<()> {
    let is_trace = |word: &str| is_same_file(Path::new(word), trace);
    let mentions =
        std::env::args_os().filter(|word| word.to_string_lossy().split('=').any(is_trace));
    if mentions.count() > 1 {
        Err(usage_error(format!("{} is named twice; trace to another", trace.display())))
    } else {
        Ok(())
    }
}

fn completions(shell: clap_complete::Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "kernelyard", &mut script);
    output::print(&String::from_utf8_lossy(&script))
}
