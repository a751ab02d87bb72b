//! Buffers and images on pooled memory.

use snugmem::vulkan::ash::vk::{self, BufferUsageFlags as Buffer, ImageUsageFlags as Image};
use snugmem::vulkan::{MemoryUse, VulkanAllocator};
use snugmem::{Error, IoError};

use crate::gpu::on_gpu;

const FORMAT: vk::Format = vk::Format::R8G8B8A8_UNORM;
const EXTENT: vk::Extent2D = vk::Extent2D {
    width: 33,
    height: 17,
};

#[test]
fn pixels_pass_through_an_image_among_buffers() {
    on_gpu(|device| {
        let (allocator, raw) = (VulkanAllocator::new(device), device.raw());
        let pixels = Vec::from_iter((0..EXTENT.width * EXTENT.height * 4).map(|i| (i % 251) as u8));
        let buffer = |usage, memory| {
            allocator
                .buffer(pixels.len() as u64, usage, memory)
                .unwrap()
        };
        let mut upload = buffer(Buffer::TRANSFER_SRC, MemoryUse::Upload);
        let before = buffer(Buffer::TRANSFER_DST, MemoryUse::DeviceLocal);
        let image = allocator
            .image_2d(FORMAT, EXTENT, Image::TRANSFER_SRC | Image::TRANSFER_DST)
            .unwrap();
        let after = buffer(Buffer::TRANSFER_DST, MemoryUse::DeviceLocal);
        let download = buffer(Buffer::TRANSFER_DST, MemoryUse::Download);
        upload.write(0, &pixels).unwrap();

        let color = vk::ImageAspectFlags::COLOR;
        let (target, source) = (
            vk::ImageLayout::TRANSFER_DST_OPTIMAL,
            vk::ImageLayout::TRANSFER_SRC_OPTIMAL,
        );
        let whole = vk::ImageSubresourceRange::default()
            .aspect_mask(color)
            .level_count(1)
            .layer_count(1);
        let ready = vk::ImageMemoryBarrier::default()
            .image(image.raw())
            .new_layout(target)
            .dst_access_mask(vk::AccessFlags::TRANSFER_WRITE)
            .subresource_range(whole);
        let filled = ready
            .old_layout(target)
            .new_layout(source)
            .dst_access_mask(vk::AccessFlags::TRANSFER_READ);
        let layers = vk::ImageSubresourceLayers::default()
            .aspect_mask(color)
            .layer_count(1);
        let all = [vk::BufferImageCopy::default()
            .image_subresource(layers)
            .image_extent(EXTENT.into())];
        let (stage, flags) = (
            vk::PipelineStageFlags::TRANSFER,
            vk::DependencyFlags::empty(),
        );
        // SAFETY: each buffer has room for the image, and all of them outlive the commands.
        unsafe {
            let fill = device.run(|commands| {
                raw.cmd_pipeline_barrier(commands, stage, stage, flags, &[], &[], &[ready]);
                raw.cmd_copy_buffer_to_image(commands, upload.raw(), image.raw(), target, &all);
            });
            let spoil = device.run(|commands| {
                for neighbour in [&before, &after] {
                    raw.cmd_fill_buffer(commands, neighbour.raw(), 0, vk::WHOLE_SIZE, !0);
                }
            });
            let fetch = device.run(|commands| {
                raw.cmd_pipeline_barrier(commands, stage, stage, flags, &[], &[], &[filled]);
                raw.cmd_copy_image_to_buffer(commands, image.raw(), source, download.raw(), &all);
            });
            fill.and(spoil).and(fetch).unwrap();
        }
        let mut found = vec![0; pixels.len()];
        download.read(0, &mut found).unwrap();
        assert!(found == pixels);
    });
}

#[test]
fn small_buffers_share_memory_and_have_addresses_of_their_own() {
    on_gpu(|device| {
        let allocator = VulkanAllocator::new(device);
        let usage = Buffer::STORAGE_BUFFER | Buffer::SHADER_DEVICE_ADDRESS;
        let make = || allocator.buffer(1000, usage, MemoryUse::DeviceLocal);
        if !device.has_device_addresses() {
            return assert!(matches!(
                make(),
                Err(Error::BadSetting { name: "usage", .. })
            ));
        }
        let buffers = Vec::from_iter((0..500).map(|_| make().unwrap()));
        let mut addresses = Vec::from_iter(buffers.iter().map(|it| it.device_address().unwrap()));
        addresses.sort_unstable();
        assert!(addresses.windows(2).all(|pair| pair[0] + 1000 <= pair[1]));
        assert_eq!(device.usage().allocations, 1);
    });
}

#[test]
fn bad_input_never_reaches_the_driver() {
    on_gpu(|device| {
        let allocator = VulkanAllocator::new(device);
        let buffer = |size, usage| allocator.buffer(size, usage, MemoryUse::Upload);
        let image = |format, width, usage| {
            allocator
                .image_2d(format, EXTENT.width(width), usage)
                .map(drop)
        };
        let mut small = buffer(10, Buffer::TRANSFER_SRC).unwrap();
        for (outcome, culprit) in [
            (buffer(0, Buffer::TRANSFER_SRC).map(drop), "size"),
            (buffer(1, Buffer::empty()).map(drop), "usage"),
            (
                buffer(1, Buffer::SHADER_BINDING_TABLE_KHR).map(drop),
                "usage",
            ),
            (image(FORMAT, 0, Image::SAMPLED), "extent"),
            (image(FORMAT, u32::MAX, Image::SAMPLED), "extent"),
            (image(FORMAT, 1, Image::TRANSIENT_ATTACHMENT), "usage"),
            (image(vk::Format::UNDEFINED, 1, Image::SAMPLED), "format"),
            (small.write(8, &[0; 3]), "offset"),
            (small.read(u64::MAX, &mut [0; 3]), "offset"),
        ] {
            assert!(
                matches!(outcome, Err(Error::BadSetting { name, .. }) if name == culprit),
                "{outcome:?}"
            );
        }
        assert!(matches!(
            buffer(u64::MAX, Buffer::TRANSFER_SRC),
            Err(Error::TooLarge { .. })
        ));
        let impossible = image(FORMAT, 1, Image::DEPTH_STENCIL_ATTACHMENT);
        assert!(matches!(
            impossible,
            Err(Error::Device(IoError::Unsupported(_)))
        ));
    });
}
