//! A store with one entry for each device.

use std::ops::{Index, IndexMut};

use crate::message::DeviceId;

pub struct PerDevice<T>(Vec<T>);

impl<T> PerDevice<T> {
    pub fn ids(&self) -> impl Iterator<Item = DeviceId> + use<T> {
        (0..self.0.len()).map(DeviceId)
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.0.iter()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.0.iter_mut()
    }
}

impl<T> FromIterator<T> for PerDevice<T> {
    fn from_iter<I: IntoIterator<Item = T>>(entries: I) -> Self {
        Self(entries.into_iter().collect())
    }
}

impl<T> Index<DeviceId> for PerDevice<T> {
    type Output = T;

    fn index(&self, device: DeviceId) -> &T {
        &self.0[device.0]
    }
}

impl<T> IndexMut<DeviceId> for PerDevice<T> {
    fn index_mut(&mut self, device: DeviceId) -> &mut T {
        &mut self.0[device.0]
    }
}
