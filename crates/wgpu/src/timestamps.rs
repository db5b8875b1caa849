//! Timing orders by the device's own clock.

use std::time::Duration;

use wgpu::BufferUsages;

use super::error_scope::capture_errors;

/// Timed orders in one batch.
const MAX_INTERVALS: u32 = 32;
const BYTES: u64 = 2 * MAX_INTERVALS as u64 * wgpu::QUERY_SIZE as u64;

/// After this many intervals in a row with no time, the device's clock counts as broken.
const MAX_EMPTY_INTERVALS: usize = 16;

pub(super) struct GpuTimer {
    /// The nanoseconds in a tick.
    pub period: f32,
    empty_intervals: usize,
    /// The query sets that are not in use.
    spare: Vec<TimestampQueries>,
}

impl GpuTimer {
    pub fn new(period: f32) -> Self {
        Self { period, empty_intervals: 0, spare: Vec::new() }
    }

    /// Some drivers offer timestamps, and then give only zeros.
    pub fn is_broken(&self) -> bool {
        self.empty_intervals >= MAX_EMPTY_INTERVALS
    }

    /// Queries for one batch, or `None` if there is no memory for them.
    pub fn acquire(&mut self, device: &wgpu::Device) -> Option<TimestampQueries> {
        self.spare.pop().or_else(|| capture_errors(device, || TimestampQueries::new(device)).ok())
    }

    /// Takes back queries whose `readback` is mapped, and returns the length of each interval.
    pub fn read(&mut self, queries: TimestampQueries) -> Vec<Option<Duration>> {
        let intervals = queries.read(self.period);
        for interval in &intervals {
            self.empty_intervals = if interval.is_some() { 0 } else { self.empty_intervals + 1 };
        }
        queries.readback.unmap();
        self.spare.push(TimestampQueries { intervals: 0, ..queries });
        intervals
    }
}

/// The timestamp queries of one batch. Each timed order has an interval: a start and a stop.
pub(super) struct TimestampQueries {
    set: wgpu::QuerySet,
    resolved: wgpu::Buffer,
    pub readback: wgpu::Buffer,
    intervals: u32,
}

impl TimestampQueries {
    fn new(device: &wgpu::Device) -> Self {
        let buffer = |usage| {
            device.create_buffer(&wgpu::BufferDescriptor {
                label: None,
                size: BYTES,
                usage,
                mapped_at_creation: false,
            })
        };
        let descriptor = wgpu::QuerySetDescriptor {
            label: None,
            ty: wgpu::QueryType::Timestamp,
            count: 2 * MAX_INTERVALS,
        };
        Self {
            set: device.create_query_set(&descriptor),
            resolved: buffer(BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC),
            readback: buffer(BufferUsages::MAP_READ | BufferUsages::COPY_DST),
            intervals: 0,
        }
    }

    pub fn is_full(&self) -> bool {
        self.intervals == MAX_INTERVALS
    }

    /// Reserves a pair of timestamps.
    pub fn reserve(&mut self) -> u32 {
        self.intervals += 1;
        self.intervals - 1
    }

    /// Describes a pass that writes an interval's start as it begins, its stop as it ends, or both.
    pub fn pass(&self, interval: u32, start: bool, stop: bool) -> wgpu::ComputePassDescriptor<'_> {
        let writes = wgpu::ComputePassTimestampWrites {
            query_set: &self.set,
            beginning_of_pass_write_index: start.then_some(2 * interval),
            end_of_pass_write_index: stop.then_some(2 * interval + 1),
        };
        wgpu::ComputePassDescriptor { label: None, timestamp_writes: Some(writes) }
    }

    /// Commands that copy the timestamps to `readback`. They have their own encoder, because some
    /// drivers give zeros if the encoder that wrote the timestamps also resolves them.
    pub fn resolve(&self, device: &wgpu::Device) -> wgpu::CommandBuffer {
        let mut encoder = device.create_command_encoder(&Default::default());
        encoder.resolve_query_set(&self.set, 0..2 * self.intervals, &self.resolved, 0);
        encoder.copy_buffer_to_buffer(&self.resolved, 0, &self.readback, 0, BYTES);
        encoder.finish()
    }

    fn read(&self, period: f32) -> Vec<Option<Duration>> {
        let Ok(bytes) = self.readback.get_mapped_range(..) else { return Vec::new() };
        let intervals = bytes.chunks_exact(16).take(self.intervals as usize);
        intervals.map(|interval| elapsed(bytemuck::pod_read_unaligned(interval), period)).collect()
    }
}

fn elapsed([start, stop]: [u64; 2], period: f32) -> Option<Duration> {
    /// No driver lets a kernel run this long: such a reading comes from a clock that jumped.
    const MAX_PLAUSIBLE: Duration = Duration::from_secs(3600);

    if start == 0 {
        return None;
    }
    let ticks = stop.checked_sub(start)?;
    let time = Duration::try_from_secs_f64(ticks as f64 * f64::from(period) * 1e-9).ok()?;
    if time.is_zero() || time >= MAX_PLAUSIBLE { None } else { Some(time) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pair_that_is_zero_or_runs_backwards_is_no_sample() {
        assert_eq!(elapsed([100, 600], 2.0), Some(Duration::from_micros(1)));
        for pair in [[0, 0], [0, 600], [600, 0], [600, 100], [600, 600], [1, u64::MAX]] {
            assert_eq!(elapsed(pair, 2.0), None, "{pair:?}");
        }
    }
}
