//! Users' WGSL. It goes to wgpu directly, with the bounds checks that cubecl would turn off.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fmt::Display;

use wgpu::naga;
use wgpu::naga::valid::{Capabilities, GlobalUse, ValidationFlags, Validator};
use wgpu::util::DeviceExt;
use wgpu::{BindingResource, BindingType, BufferBinding, BufferBindingType, ComputePipeline};

use crate::Result;
use crate::error::error;
use crate::ops::custom::{GpuSource, Launch};

/// A uniform buffer's size is a multiple of this many words.
const UNIFORM_WORDS: usize = 4;

/// Errors are left to the caller's error scopes.
pub(super) struct Pipelines {
    device: wgpu::Device,
    queue: wgpu::Queue,
    compiled: RefCell<HashMap<GpuSource, Compiled>>,
}

struct Compiled {
    /// By the number of tensors.
    pipelines: HashMap<usize, ComputePipeline>,
    /// The lowest binding that the kernel writes to.
    first_written: Option<usize>,
}

/// The lowest binding that a kernel, which wgpu has accepted, writes to.
fn first_written(source: &GpuSource) -> Result<Option<usize>> {
    let refusal = |cause: &dyn Display| error!(Engine, "the kernel `{}` did not compile: {cause}", source.entry);
    let module = naga::front::wgsl::parse_str(&source.text).map_err(|cause| refusal(&cause))?;
    let info = Validator::new(ValidationFlags::all(), Capabilities::all())
        .validate(&module)
        .map_err(|cause| refusal(&cause))?;
    let entry = module.entry_points.iter().position(|entry| entry.name == source.entry);
    let uses = info.get_entry_point(entry.ok_or_else(|| refusal(&"it is not in the source"))?);
    let written = module
        .global_variables
        .iter()
        .filter(|&(handle, _)| uses[handle].intersects(GlobalUse::WRITE | GlobalUse::ATOMIC));
    Ok(written.filter_map(|(_, variable)| Some(variable.binding.as_ref()?.binding as usize)).min())
}

impl Pipelines {
    pub(super) fn new(device: wgpu::Device, queue: wgpu::Queue) -> Self {
        Self { device, queue, compiled: RefCell::default() }
    }

    pub(super) fn get(&self, source: &GpuSource, tensors: usize) -> Option<ComputePipeline> {
        self.compiled.borrow().get(source)?.pipelines.get(&tensors).cloned()
    }

    pub(super) fn keep(&self, source: &GpuSource, tensors: usize, pipeline: ComputePipeline) -> Result<()> {
        let new = Compiled { pipelines: HashMap::new(), first_written: first_written(source)? };
        self.compiled.borrow_mut().entry(source.clone()).or_insert(new).pipelines.insert(tensors, pipeline);
        Ok(())
    }

    /// Refuses a kernel that has been kept if it writes to one of its first bindings, which are `inputs`. Other
    /// tensors share those values, and our own kernels trust indices that have been validated.
    pub(super) fn check_writes(&self, source: &GpuSource, inputs: usize) -> Result<()> {
        match self.compiled.borrow()[source].first_written.filter(|&binding| binding < inputs) {
            Some(input) => Err(error!(Invalid, "the kernel `{}` writes to its input {input}", source.entry)),
            None => Ok(()),
        }
    }

    /// Inputs are writable too: several tensors may lie in one buffer, which wgpu lets a dispatch use in one way only.
    pub(super) fn compile(&self, source: &GpuSource, tensors: usize) -> ComputePipeline {
        let entry = |binding: usize| wgpu::BindGroupLayoutEntry {
            binding: binding as u32,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: BindingType::Buffer {
                ty: if binding < tensors {
                    BufferBindingType::Storage { read_only: false }
                } else {
                    BufferBindingType::Uniform
                },
                has_dynamic_offset: false,
                min_binding_size: None,
            },
            count: None,
        };
        let label = Some(source.entry.as_str());
        let entries: Vec<_> = (0..=tensors).map(entry).collect();
        let group = self.device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label, entries: &entries });
        let layout = wgpu::PipelineLayoutDescriptor { label, bind_group_layouts: &[Some(&group)], immediate_size: 0 };
        let module = wgpu::ShaderModuleDescriptor { label, source: wgpu::ShaderSource::Wgsl((&source.text).into()) };
        self.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label,
            layout: Some(&self.device.create_pipeline_layout(&layout)),
            module: &self.device.create_shader_module(module),
            entry_point: label,
            compilation_options: Default::default(),
            cache: None,
        })
    }

    /// Submits the kernel behind whatever has been submitted so far.
    pub(super) fn launch(&self, pipeline: &ComputePipeline, launch: &Launch, tensors: Vec<BufferBinding>) {
        let mut words = launch.words.clone();
        words.resize(words.len().max(1).next_multiple_of(UNIFORM_WORDS), 0);
        let arguments = self.device.create_buffer_init(&wgpu::util::BufferInitDescriptor {
            label: None,
            contents: bytemuck::cast_slice(&words),
            usage: wgpu::BufferUsages::UNIFORM,
        });
        let resources = tensors.into_iter().map(BindingResource::Buffer).chain([arguments.as_entire_binding()]);
        let entries: Vec<_> =
            (0..).zip(resources).map(|(binding, resource)| wgpu::BindGroupEntry { binding, resource }).collect();
        let layout = pipeline.get_bind_group_layout(0);
        let group = self.device.create_bind_group(&wgpu::BindGroupDescriptor {
            label: None,
            layout: &layout,
            entries: &entries,
        });

        let mut encoder = self.device.create_command_encoder(&Default::default());
        let mut pass = encoder.begin_compute_pass(&Default::default());
        pass.set_pipeline(pipeline);
        pass.set_bind_group(0, &group, &[]);
        let [x, y, z] = launch.groups.map(|count| u32::try_from(count).unwrap_or(u32::MAX));
        pass.dispatch_workgroups(x, y, z);
        drop(pass);
        self.queue.submit([encoder.finish()]);
    }
}
