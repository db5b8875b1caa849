//! Every metric's name, type and help text. docs/metrics.md adds their labels.

#[derive(Debug, Clone, Copy)]
pub(super) enum Kind {
    Counter,
    Gauge,
    Histogram,
}

pub(super) struct Metric {
    pub name: &'static str,
    pub kind: Kind,
    pub help: &'static str,
}

macro_rules! catalogue {
    ($($constant:ident: $kind:ident $name:literal $help:literal;)*) => {
        $(pub(super) const $constant: &str = $name;)*
        pub(super) const ALL: &[Metric] = &[$(Metric { name: $name, kind: Kind::$kind, help: $help }),*];
    };
}

catalogue! {
    JOBS: Counter "kernelyard_jobs_total"
        "Jobs that have ended: done, failed or cancelled.";
    SELECTIONS: Counter "kernelyard_selections_total"
        "Jobs that each kernel has served, and why it was chosen.";
    JOB_WAIT: Histogram "kernelyard_job_wait_seconds"
        "From a job's submit until its device has it. Sampled.";
    KERNEL_DURATION: Histogram "kernelyard_kernel_duration_seconds"
        "A job's time in its kernel. Sampled.";
    JOB_DURATION: Histogram "kernelyard_job_duration_seconds"
        "From a job's submit to its end. Sampled.";
    CALLS_IN_FLIGHT: Gauge "kernelyard_calls_in_flight"
        "Jobs, sequences, reads and writes that are admitted and have not ended.";
    ADMISSION_LIMIT: Gauge "kernelyard_admission_limit"
        "The calls in flight at which submit waits.";
    DEVICE_INFO: Gauge "kernelyard_device_info"
        "Always 1.";
    DEVICE_UP: Gauge "kernelyard_device_up"
        "1 while the device takes work, and 0 while it is lost.";
    DEVICE_LOSSES: Counter "kernelyard_device_losses_total"
        "Times that the device was lost, or stopped answering.";
    DEVICE_BUSY: Gauge "kernelyard_device_busy_seconds"
        "A running total of the time in which the device had work.";
    QUEUE_DEPTH: Gauge "kernelyard_queue_depth"
        "Jobs, transfers and trial runs that are placed on the device and have not ended.";
    QUEUE_BACKLOG: Gauge "kernelyard_queue_backlog_seconds"
        "The predicted time of those.";
    MEMORY_BYTES: Gauge "kernelyard_device_memory_bytes"
        "What a GPU holds for tensors and trials.";
    MEMORY_LIMIT_BYTES: Gauge "kernelyard_device_memory_limit_bytes"
        "What a GPU may hold. It is absent while there is no limit.";
    POOL_BYTES: Gauge "kernelyard_device_pool_bytes"
        "Free buffers that a GPU keeps for reuse.";
    EVICTIONS: Counter "kernelyard_device_evictions_total"
        "Tensors that had to leave a GPU to make room.";
    TRANSFERS: Counter "kernelyard_transfers_total"
        "Copies between the host and a GPU: upload or download.";
    TRANSFERRED_BYTES: Counter "kernelyard_transferred_bytes_total"
        "The bytes in those.";
    COMPILES: Counter "kernelyard_compiles_total"
        "Compiles that have ended: done or failed.";
    COMPILE_DURATION: Histogram "kernelyard_compile_duration_seconds"
        "The time of each compile.";
    KERNEL_CACHE_HITS: Counter "kernelyard_kernel_cache_hits_total"
        "Runs whose kernel was compiled already.";
    KERNEL_CACHE_EVICTIONS: Counter "kernelyard_kernel_cache_evictions_total"
        "Compiled kernels that had to make room.";
    TRIALS: Counter "kernelyard_trials_total"
        "Trials that have ended: timed, proven, rejected or inconclusive.";
    AUDITS: Counter "kernelyard_audits_total"
        "Audits that have ended: proven, rejected or inconclusive.";
    TRIAL_DURATION: Histogram "kernelyard_trial_duration_seconds"
        "What each trial or audit cost, with its copies and reference runs.";
    SWITCHES: Counter "kernelyard_switches_total"
        "Changes of the candidate that serves a problem.";
    DRIFTS: Counter "kernelyard_drifts_total"
        "Changes of speed that were the whole device's, or the serving candidate's alone.";
    QUARANTINES: Counter "kernelyard_quarantines_total"
        "Variants found wrong. With served true, one had written results.";
    SERVING: Gauge "kernelyard_serving_seconds"
        "A running total of device time in jobs.";
    LEARNING: Gauge "kernelyard_learning_seconds"
        "A running total of device time in trials and audits, apart from tune's.";
    SAVED: Gauge "kernelyard_saved_seconds"
        "A running total of how much longer the jobs would have taken in frozen mode. A bad guess lowers it.";
    LEARNING_BUDGET: Gauge "kernelyard_learning_budget_ratio"
        "The setting selector.budget.";
    MAX_TRIAL: Gauge "kernelyard_max_trial_seconds"
        "The setting selector.max_trial.";
    PROFILE_SAVES: Counter "kernelyard_profile_saves_total"
        "Saves of the profile: done or failed.";
    ACTOR_RESTARTS: Counter "kernelyard_actor_restarts_total"
        "Times that the selector or the registry panicked and was rebuilt.";
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_docs_list_every_metric_with_its_type_and_no_other() {
        let rows = include_str!("../../docs/metrics.md")
            .lines()
            .filter(|line| line.starts_with("| `kernelyard_"));
        let listed = rows.map(|row| Vec::from_iter(row.split('|').skip(1).take(2)).concat());
        let known = super::ALL
            .iter()
            .map(|metric| format!(" `{}`  {:?} ", metric.name, metric.kind).to_lowercase());
        assert_eq!(Vec::from_iter(listed), Vec::from_iter(known));
    }
}
