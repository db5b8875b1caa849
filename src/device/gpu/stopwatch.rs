//! Timing orders by the device's own clock.

use std::time::Duration;

use wgpu::BufferUsages;

use super::checked;

/// Timed orders in one batch.
const CAPACITY: u32 = 32;
const BYTES: u64 = 2 * CAPACITY as u64 * wgpu::QUERY_SIZE as u64;

/// After this many laps in a row with no time, the device's clock is given up.
const MOST_DUDS: usize = 16;

pub(super) struct Clock {
    /// The nanoseconds in a tick.
    pub period: f32,
    duds: usize,
    /// Those that no batch has.
    spare: Vec<Stopwatch>,
}

impl Clock {
    pub fn new(period: f32) -> Self {
        Self { period, duds: 0, spare: Vec::new() }
    }

    /// Some drivers offer timestamps, and then give only zeros.
    pub fn is_stopped(&self) -> bool {
        self.duds >= MOST_DUDS
    }

    /// Nothing, if there is no memory for one.
    pub fn stopwatch(&mut self, device: &wgpu::Device) -> Option<Stopwatch> {
        self.spare.pop().or_else(|| checked(device, || Stopwatch::new(device)).ok())
    }

    /// Takes back a stopwatch whose `readback` is mapped, and gives each lap's time.
    pub fn read(&mut self, watch: Stopwatch) -> Vec<Option<Duration>> {
        let laps = watch.read(self.period);
        self.duds =
            laps.iter().fold(self.duds, |duds, lap| if lap.is_some() { 0 } else { duds + 1 });
        watch.readback.unmap();
        self.spare.push(Stopwatch { laps: 0, ..watch });
        laps
    }
}

/// Timestamp queries for one batch.
pub(super) struct Stopwatch {
    queries: wgpu::QuerySet,
    resolved: wgpu::Buffer,
    pub readback: wgpu::Buffer,
    laps: u32,
}

impl Stopwatch {
    fn new(device: &wgpu::Device) -> Self {
        let buffer = |usage| {
            device.create_buffer(&wgpu::BufferDescriptor {
                label: None,
                size: BYTES,
                usage,
                mapped_at_creation: false,
            })
        };
        let queries = wgpu::QuerySetDescriptor {
            label: None,
            ty: wgpu::QueryType::Timestamp,
            count: 2 * CAPACITY,
        };
        Self {
            queries: device.create_query_set(&queries),
            resolved: buffer(BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC),
            readback: buffer(BufferUsages::MAP_READ | BufferUsages::COPY_DST),
            laps: 0,
        }
    }

    pub fn is_full(&self) -> bool {
        self.laps == CAPACITY
    }

    /// Reserves a pair of timestamps.
    pub fn lap(&mut self) -> u32 {
        self.laps += 1;
        self.laps - 1
    }

    /// Has a pass write a lap's start as it begins, its stop as it ends, or both.
    pub fn pass(&self, lap: u32, start: bool, stop: bool) -> wgpu::ComputePassDescriptor<'_> {
        let writes = wgpu::ComputePassTimestampWrites {
            query_set: &self.queries,
            beginning_of_pass_write_index: start.then_some(2 * lap),
            end_of_pass_write_index: stop.then_some(2 * lap + 1),
        };
        wgpu::ComputePassDescriptor { label: None, timestamp_writes: Some(writes) }
    }

    /// Some drivers resolve zeros in the encoder that wrote the timestamps, so this has its own.
    pub fn resolve(&self, device: &wgpu::Device) -> wgpu::CommandBuffer {
        let mut encoder = device.create_command_encoder(&Default::default());
        encoder.resolve_query_set(&self.queries, 0..2 * self.laps, &self.resolved, 0);
        encoder.copy_buffer_to_buffer(&self.resolved, 0, &self.readback, 0, BYTES);
        encoder.finish()
    }

    fn read(&self, period: f32) -> Vec<Option<Duration>> {
        let Ok(bytes) = self.readback.get_mapped_range(..) else { return Vec::new() };
        let laps = bytes.chunks_exact(16).take(self.laps as usize);
        laps.map(|lap| elapsed(bytemuck::pod_read_unaligned(lap), period)).collect()
    }
}

fn elapsed([start, stop]: [u64; 2], period: f32) -> Option<Duration> {
    /// No driver lets a kernel run this long: such a reading comes from a clock that jumped.
    const ABSURD: Duration = Duration::from_secs(3600);

    let ticks = stop.checked_sub(start).filter(|_| start != 0)?;
    let time = Duration::try_from_secs_f64(ticks as f64 * f64::from(period) * 1e-9).ok()?;
    (!time.is_zero() && time < ABSURD).then_some(time)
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
