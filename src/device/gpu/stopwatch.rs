//! Timestamp queries for one batch.

use std::time::Duration;

use wgpu::BufferUsages;

/// Timed orders in one batch.
const CAPACITY: u32 = 32;
const BYTES: u64 = 2 * CAPACITY as u64 * wgpu::QUERY_SIZE as u64;

pub(super) struct Stopwatch {
    queries: wgpu::QuerySet,
    resolved: wgpu::Buffer,
    pub readback: wgpu::Buffer,
    laps: u32,
}

impl Stopwatch {
    pub fn new(device: &wgpu::Device) -> Self {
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

    /// Readies it for another batch, once it has been read.
    pub fn reset(self) -> Self {
        self.readback.unmap();
        Self { laps: 0, ..self }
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

    /// Each lap's time, once `readback` is mapped. `period` is the nanoseconds in a tick.
    pub fn read(&self, period: f32) -> Vec<Option<Duration>> {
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
